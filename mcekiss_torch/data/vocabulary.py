"""What other projects call their columns, splits and cameras, and how they name their files."""

import re

#: A CSV's columns, by their names in lower case and without punctuation. The first present counts.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "id": ("id", "identity", "individualid", "individual", "personid", "pid", "label"),
    "camera": ("camera", "cameraid", "camid", "cam"),
    "split": ("split", "originalsplit", "subset"),
    "group": ("group", "sequence", "track", "trackid"),
    "date": ("date", "datetime", "timestamp"),
    "box": ("bbox", "box"),
    "is_query": ("isquery",),
    "is_gallery": ("isgallery",),
}
#: A box in four columns: two corners, or a corner and the size.
CORNER_COLUMNS = (("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"))
SIZE_COLUMNS = (
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
    ("bboxx", "bboxy", "bboxw", "bboxh"),
)

#: The parts of a split. Rows that are `both` query each other.
ROLES = {
    "train": ("train", "training", "database"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
    "query": ("query", "queries", "probe"),
    "gallery": ("gallery",),
    "both": (),
}
ROLE_OF_WORD = {word: role for role, words in ROLES.items() for word in words}
#: A folder whose name has only such words and a split's is no individual's.
GENERIC_WORDS = {"image", "images", "img", "imgs", "bounding", "box", "bbox", "gt", "all", "set"}

CAMERA_FOLDER = re.compile(r"cam(era)?[ _-]?\d+|cam(era)?[ _-][a-z]|cam[ab]", re.IGNORECASE)
#: The id and camera in 0002_c1s1_000451_03.jpg, 0001_c2_f0046182.jpg or 0002_c002_00030600_0.jpg.
MARKET_NAME = re.compile(r"(?P<id>-1|\d{1,7})_c(?P<camera>\d+)(?P<sequence>s\d+)?[_.]")
MARKET_DISTRACTOR = "0000"
VIPER_NAME, VIPER_CAMERAS = re.compile(r"(\d{3})_\d+\."), {"cam_a": "a", "cam_b": "b"}
#: The camera in 0000_000_01_0303morning_0015_0.jpg, and a line of a list of such files.
MSMT_NAME = re.compile(r"\d+_\d+_(?P<camera>\d+)_\d+[a-z]")
LISTED_FILE = re.compile(r"(.+\.\w+)\s+(-?\d+)")


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def role_of(name: str) -> str | None:
    """The part of a split that a name such as `bounding_box_train` or `list_query` speaks of."""
    return next((ROLE_OF_WORD[word] for word in words_of(name) if word in ROLE_OF_WORD), None)


def names_nobody(folder: str) -> bool:
    """Whether a folder is plainly a split's or a camera's. Alone, `Val` is a person's."""
    generic = {*GENERIC_WORDS, *ROLE_OF_WORD} - {"val"}
    words = re.split(r"[ _-]", folder.lower())
    return generic.issuperset(words) or bool(CAMERA_FOLDER.fullmatch(folder))
