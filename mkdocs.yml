site_name: bdlrun
site_dir: build/site
theme: readthedocs
strict: true
use_directory_urls: false
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn, absolute_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            force_inspection: true
            members: false
nav:
  - index.md
  - Learn: [tutorial.md, python.md, examples.md]
  - Do a job: [papers.md, comparing.md, references.md, own-code.md, own-data.md, questions.md, targets.md, loaders.md, pretrained.md, sweeps.md, devices.md]
  - Look something up: [configuration.md, outputs.md, report.md, data.md, models.md, priors-and-likelihoods.md, table-files.md, api.md, compatibility.md, glossary.md]
  - Understand: [methods.md, defaults.md, results.md, performance.md, architecture.md]
