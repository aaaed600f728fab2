# Reviews each pull request, annotates its lines, and fails on a finding at P1 or above.
name: Review

# Never `pull_request_target`, which would give a fork's pull request your secrets.
on: pull_request

permissions: {}

concurrency:
  group: review-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  # This job has the provider's key. It runs the change's code only in the sandbox.
  review:
    # Pull requests from forks and from Dependabot get no secrets.
    if: >-
      github.event.pull_request.head.repo.full_name == github.repository
      && github.event.pull_request.user.login != 'dependabot[bot]'
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    outputs:
      reported: ${{ steps.triode.outputs.report-file != '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          persist-credentials: false
      - id: triode
        uses: OWNER/triode@COMMIT
        with:
          api-key: ${{ secrets.OPENAI_API_KEY }}
          fail-on: P1
          max-cost: 2
      - if: ${{ !cancelled() && steps.triode.outputs.report-file }}
        uses: actions/upload-artifact@v4
        with:
          name: review
          path: |
            ${{ steps.triode.outputs.report-file }}
            ${{ steps.triode.outputs.sarif-file }}

  # This job may write, so it has neither the key nor the code.
  comment:
    needs: review
    if: ${{ !cancelled() && needs.review.outputs.reported == 'true' }}
    runs-on: ubuntu-24.04
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: review
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file report.md
