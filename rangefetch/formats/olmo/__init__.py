"""OLMo and OLMo-core: configs, mixes, token files, and the exact reads of a run."""
