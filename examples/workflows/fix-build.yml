# When the workflow "CI" fails on main, has triode fix it and opens a pull request.
name: Fix the build

on:
  workflow_run:
    workflows: [CI]
    types: [completed]
    branches: [main]

permissions: {}

concurrency: fix-build

jobs:
  # This job has the provider's key. The model's changes run only in the sandbox.
  fix:
    # A fork can name its branch main too, but it cannot push here.
    if: >-
      github.event.workflow_run.conclusion == 'failure'
      && github.event.workflow_run.event == 'push'
      && github.event.workflow_run.head_repository.full_name == github.repository
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      actions: read
      contents: read
    outputs:
      changed: ${{ steps.triode.outputs.patch-file != '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.workflow_run.head_sha }}
          persist-credentials: false
      - name: Fetch the log
        env:
          GH_TOKEN: ${{ github.token }}
          RUN: ${{ github.event.workflow_run.id }}
        run: gh run view "$RUN" --log-failed >"$RUNNER_TEMP/build.log"
      # Install your project's dependencies here, since the sandbox has no network. After the next
      # step, run nothing from the checkout.
      - id: triode
        uses: OWNER/triode@COMMIT
        with:
          command: exec
          api-key: ${{ secrets.OPENAI_API_KEY }}
          prompt: The build failed with this log. Fix the cause, and do not weaken any test.
          input-file: ${{ runner.temp }}/build.log
          until: make test
          max-cost: 5
      - if: steps.triode.outputs.patch-file
        uses: actions/upload-artifact@v4
        with:
          name: fix
          path: |
            ${{ steps.triode.outputs.patch-file }}
            ${{ steps.triode.outputs.report-file }}

  # This job may write, so it has no key and runs none of the code.
  propose:
    needs: fix
    if: needs.fix.outputs.changed == 'true'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.workflow_run.head_sha }}
          persist-credentials: true
      - uses: actions/download-artifact@v5
        with:
          name: fix
          path: ${{ runner.temp }}/fix
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: triode/fix-${{ github.run_id }}-${{ github.run_attempt }}
        run: |
          git switch --create "$BRANCH"
          git apply --index "$RUNNER_TEMP/fix/changes.patch"
          git -c user.name=triode -c user.email=triode@example.com commit --message "Fix the build"
          git push origin "$BRANCH"
          touch "$RUNNER_TEMP/fix/report.md"
          gh pr create --draft --base main --head "$BRANCH" --title "Fix the build" \
            --body-file "$RUNNER_TEMP/fix/report.md"
