"""wids: indexed WebDataset tars."""
