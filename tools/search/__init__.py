"""Gallery search: the nearest images of query images, in a directory or in a features file."""

# The model of `mscan search` for a gallery of images. It is independent of the API's default: a directory has no
# stored features, so a better model can replace this one without invalidating any.
DEFAULT_DIRECTORY_MODEL = "market1501-fusion"
