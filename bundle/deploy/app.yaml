# For `monai-deploy package --config`.
application:
  title: calfuse
  version: 0.6.0
  input-formats: [file]
  output-formats: [file]
resources:
  cpu: 2
  gpu: 0
  memory: 4Gi
