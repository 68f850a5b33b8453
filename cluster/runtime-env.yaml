# For `ray job submit --runtime-env cluster/runtime-env.yaml`, run from the repository's root.
# It ships this source and your recipes. The nodes must already have the dependencies, as cluster/Dockerfile's do.
working_dir: .
excludes: [/.git, /.venv, /.tools, /runs]
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "120" # time for a checkpoint after `ray job stop`; Ray allows 3 s
  RAY_USAGE_STATS_ENABLED: "0"
  MLFLOW_DISABLE_TELEMETRY: "true"
