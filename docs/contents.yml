# The order of the site's pages.
root: README
subtrees:
  - entries:
      - file: docs/tutorial
  - caption: How to
    entries:
      - file: docs/how-to/install
      - file: docs/how-to/keras
      - file: docs/how-to/pytorch
      - file: docs/how-to/scikit-learn
      - file: docs/how-to/compare
      - file: docs/how-to/tune
      - file: docs/how-to/uncertainty
      - file: docs/how-to/serve
      - file: docs/how-to/retrain
      - file: docs/how-to/gpus
      - file: docs/how-to/clusters
  - caption: Reference
    entries:
      - file: docs/reference/commands
      - file: docs/reference/python
      - file: docs/reference/flow-files
      - file: docs/reference/tables
      - file: docs/reference/splits
      - file: docs/reference/models
      - file: docs/reference/default-model
      - file: docs/reference/statistics
      - file: docs/reference/methods
      - file: docs/reference/engines
      - file: docs/reference/gate
      - file: docs/reference/run-folders
      - file: docs/reference/stores
      - file: docs/reference/secrets
      - file: docs/reference/gpus
      - file: docs/reference/workers
      - file: docs/reference/performance
      - file: docs/reference/tested
  - caption: Project
    entries:
      - file: CHANGELOG
      - file: docs/architecture
