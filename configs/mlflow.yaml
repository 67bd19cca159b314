# An overlay for train.yaml that logs each epoch to MLflow as well as TensorBoard. It needs `pip install mlflow`.
# The log goes to MLFLOW_TRACKING_URI, or else to mlruns.db in the working folder.

handlers#mlflow:
  _target_: MLFlowHandler
  _disabled_: $not @is_main
  experiment_name: calfuse
  run_name: $@output_dir.name
  experiment_param: "${name: value for name, value in @plan.description.recipe.items() if name != 'overlay'}"
  iteration_log: false
  close_on_complete: true
validate#mlflow:
  _target_: MLFlowHandler
  _disabled_: $not @is_main
  experiment_name: calfuse
  run_name: $@output_dir.name
  iteration_log: false
+validate#handlers: ["@validate#mlflow"]
