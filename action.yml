name: triode
description: Review a change, or run a task, with the triode coding agent in its sandbox.

inputs:
  command:
    description: "`review`, or `exec` for a task."
    default: review
  api-key:
    description: The provider's key. Only triode gets it, and never the commands that it runs.
  api-key-variable:
    description: The variable in which the provider expects its key.
    default: OPENAI_API_KEY
  model:
    description: The model, as for `-m`.
  config:
    description: Settings, as the text of a config.toml.
  max-cost:
    description: The most that the run may cost, in dollars.
  base:
    description: For a review, the branch or commit to compare with. By default, the pull request's.
  fail-on:
    description: For a review, the least urgent priority that fails the step, from P0 to P3.
  prompt:
    description: The task. For a review, what to review in place of the change against `base`.
  input-file:
    description: For a task, a file such as a build log, which the model gets beside the prompt.
  until:
    description: For a task, a command that must pass in the sandbox before the task is done.
  sandbox:
    description: For a task, `workspace-write` or `read-only`.
    default: workspace-write
  working-directory:
    description: Where to work.
    default: .
  triode-path:
    description: An installed `triode` command. Without it, the action installs its own version.

outputs:
  reason:
    description: Why the run ended, such as `completed`, `findings` or `check_failed`.
    value: ${{ steps.run.outputs.reason }}
  cost:
    description: In dollars. Empty if the model's price is not known.
    value: ${{ steps.run.outputs.cost }}
  changed-files:
    description: A JSON list of the changed files, each with its `path` and `kind`.
    value: ${{ steps.run.outputs.changed-files }}
  report-file:
    description: The findings or the answer as Markdown, safe to post as a comment.
    value: ${{ steps.run.outputs.report-file }}
  sarif-file:
    description: A finished review's findings, for code scanning.
    value: ${{ steps.run.outputs.sarif-file }}
  patch-file:
    description: What a task changed, for `git apply`. Empty if it changed nothing.
    value: ${{ steps.run.outputs.patch-file }}
  events-file:
    description: All that `--json` printed.
    value: ${{ steps.run.outputs.events-file }}

# Inputs reach the scripts only as variables, so none is read as code. `-I` keeps Python from
# importing the checkout's files.
runs:
  using: composite
  steps:
    - id: install
      if: inputs.triode-path == ''
      shell: bash
      run: |
        venv="$(mktemp -d "$RUNNER_TEMP/triode-venv.XXXXXX")"
        cd "$GITHUB_ACTION_PATH"
        python3 -I -m venv "$venv"
        "$venv/bin/python" -I -m pip install --quiet --constraint constraints.txt .
        echo "triode=$venv/bin/triode" >>"$GITHUB_OUTPUT"
    - id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_TRIODE: ${{ inputs.triode-path || steps.install.outputs.triode }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_API_KEY: ${{ inputs.api-key }}
        INPUT_API_KEY_VARIABLE: ${{ inputs.api-key-variable }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_MAX_COST: ${{ inputs.max-cost }}
        INPUT_BASE: ${{ inputs.base || github.event.pull_request.base.sha }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_PROMPT: ${{ inputs.prompt }}
        INPUT_INPUT_FILE: ${{ inputs.input-file }}
        INPUT_UNTIL: ${{ inputs.until }}
        INPUT_SANDBOX: ${{ inputs.sandbox }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/scripts/action.py"
