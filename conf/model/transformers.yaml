# A Hugging Face model for sequence classification, with its own tokenizer.
defaults:
  - /schema/model@_here_: transformers
