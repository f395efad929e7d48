"""The names that options take. No torch here, so that `--help` can list them at once."""

DEFAULT_FEATURES = "gog-fast,lomo-sym,paper-sym-whole"
METHODS = ("euclidean", "cosine", "kiss", "smoothed", "mce-paper", "mce", "xqda")
FORMS = ("indefinite", "psd", "cosine")
GALLERY_RULES = ("camera", "random")
DEFAULT_FALSE_ACCEPT_RATE = 0.1
MODEL_FILE = "model.safetensors"
RESULT_FILES = ("results.json", "cmc.png", "report.html")
