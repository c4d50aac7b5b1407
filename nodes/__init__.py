"""The nodes: one module per feature, each with its schemas and bodies."""
