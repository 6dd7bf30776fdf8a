site_name: stepkit
site_description: Write the training step once, for TensorFlow and Keras.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/docstring_examples.py]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/gradient-penalty.md
      - how-to/averaged-teacher.md
      - how-to/fine-tuning.md
      - how-to/paired-images.md
      - how-to/csv-and-tfrecord.md
      - how-to/no-data-set.md
      - how-to/cluster.md
      - recipes.md
  - Bring your code: [steps.md, fit.md, moving.md, data.md, images.md]
  - Train: [running.md, restoring.md, devices.md, clusters.md, storage.md, notebooks.md]
  - Find faults: [check.md, mistakes.md, divergence.md]
  - Experiment: [sweeps.md, comparing.md, trackers.md, quality.md]
  - Use a model: [after-training.md, export.md]
  - Go faster: [speed.md, bench.md, benchmarks.md]
  - Look up: [reference.md, api.md, format.md, versions.md, architecture.md]
