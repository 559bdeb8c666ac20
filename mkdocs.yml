# `make docs` builds this with Zensical, the successor of Material for MkDocs.
site_name: nbkit
site_description: Train image networks in Jupyter, watch them and steer them while they run
# Pages link to files, so that site/index.html can be opened without a server. Search needs one.
use_directory_urls: false

theme:
  font: false # Reading needs no network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/reference.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
  - Guides:
      - Tasks:
          - guides/self-denoise.md
          - guides/denoise.md
          - guides/segment.md
          - guides/painting.md
          - guides/instances.md
          - guides/classify.md
          - guides/upscale.md
          - guides/pairs.md
          - guides/images.md
          - guides/volumes.md
          - guides/large-data.md
      - Without code:
          - guides/web-page.md
          - guides/command-line.md
      - Experiments:
          - guides/dashboard.md
          - guides/steering.md
          - guides/logging.md
          - guides/rewinding.md
          - guides/saving.md
          - guides/sweeps.md
      - Models:
          - guides/own-model.md
          - guides/training-step.md
          - guides/batches.md
          - guides/pytorch.md
          - guides/export.md
      - Hardware:
          - guides/gpu.md
          - guides/workers.md
  - Reference:
      - reference/index.md
      - Names:
          - api/data.md
          - api/runs.md
          - api/layers.md
          - api/functional.md
          - api/optimizers.md
          - api/experiments.md
          - api/panels.md
          - api/cluster.md
      - Tables:
          - reference/formats.md
          - reference/prediction.md
          - reference/units.md
          - reference/masks.md
          - reference/labels.md
          - reference/objects.md
          - reference/presets.md
          - reference/scores.md
          - reference/panels.md
          - reference/training-step.md
          - reference/batches.md
          - reference/pytorch.md
          - reference/gpu.md
          - reference/workers.md
          - reference/files.md
          - reference/limits.md
  - performance.md
  - development.md
