import pytest

from mscan.data_prep import market1501, viper
from mscan.data_prep.errors import MscanError
from mscan.data_prep.labelling import label_images
from mscan.data_prep.user_dataset import SPLIT_NAMING_RULE, UNSPLIT_NAMING_RULE


@pytest.mark.parametrize("root", ["", "outer/inner"])
@pytest.mark.parametrize(
    ("rule", "name", "expected"),
    [
        (market1501.NAMING_RULE, "bounding_box_train/0002_c1s1_000451_03.jpg", (2, 1, "train")),
        (market1501.NAMING_RULE, "bounding_box_test/-1_c3s2_000001_00.jpg", (-1, 3, "gallery")),
        (market1501.NAMING_RULE, "bounding_box_test/0000_c6s1_000001_00.JPG", (0, 6, "gallery")),
        (market1501.NAMING_RULE, "gt_bbox/1488_c1s6_023021_00.jpg.jpg", (1488, 1, "multi_query")),
        (viper.NAMING_RULE, "cam_a/000_45.bmp", (0, None, "query")),
        (viper.NAMING_RULE, "cam_b/873_180.bmp", (873, None, "gallery")),
        (SPLIT_NAMING_RULE, "Query/12_C10_x.png", (12, 10, "query")),
        (SPLIT_NAMING_RULE, "train/Ana/day 1/a.png", ("Ana", None, "train")),
        (UNSPLIT_NAMING_RULE, "0007_c2.jpg", (7, 2, None)),
        (UNSPLIT_NAMING_RULE, "Ana/0007_c2.jpg", ("Ana", 2, None)),
        (UNSPLIT_NAMING_RULE, "0/a.jpg", ("0", None, None)),
        (UNSPLIT_NAMING_RULE, "Chloe\u0301/a.jpg", ("Chlo\u00e9", None, None)),
    ],
)
def test_name_gives_identity_camera_and_subset(rule, name, expected, root):
    name = f"{root}/{name}".lstrip("/")
    assert label_images([name], rule, root) == [(name, *expected)]


@pytest.mark.parametrize(
    ("rule", "names", "message"),
    [
        (market1501.NAMING_RULE, ["query/0002_c1_f0046182.jpg"], "query/0002_c1_f0046182.jpg is not named like Market"),
        (viper.NAMING_RULE, ["cam_a/001_45.bmp", "cam_a/a.bmp"], "cam_a/a.bmp is not named like VIPeR"),
        (UNSPLIT_NAMING_RULE, ["1_c1.jpg", "a.jpg"], "a.jpg is neither in an identity subdirectory nor named like"),
        (UNSPLIT_NAMING_RULE, ["a.jpg", "Ana/b.jpg"], "a.jpg is not in an identity subdirectory"),
        (SPLIT_NAMING_RULE, ["gallery/Ana/a.jpg", "query/1_c1.jpg"], "query/1_c1.jpg is not in an identity subdir"),
    ],
)
def test_ambiguous_listing_is_rejected_by_file_name(rule, names, message):
    with pytest.raises(MscanError) as error_info:
        label_images(names, rule)
    assert str(error_info.value).startswith(message)
