"""The stages of an audit, from a source to verified pairs."""
