site_name: Tickwright
site_dir: build/manual
strict: true
use_directory_urls: false  # so that it can be read from a folder
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/source]
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            extensions: [docs/site_hooks.py:OurSource]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false  # a twin is written with async, and called without
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - choosing.md
  - Background work: [tasks.md, workflows.md, timers.md, queues.md, outbox.md, django.md, ttl.md, capture.md]
  - Actors and spots: [actors.md, spots.md, cluster.md, live.md, conversations.md]
  - Running it: [dashboard.md, tracing.md, production.md, stores.md, command.md, testing.md, migrating.md]
  - Reference:
      - reference/actors.md
      - reference/messages.md
      - reference/stores.md
      - reference/extras.md
      - guarantees.md
      - benchmarks.md
      - glossary.md
  - Changing it: [architecture.md, simulation.md]
