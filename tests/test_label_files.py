"""Class names, in the files that people keep them in."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from timm.data import ImageNetInfo

from acclimate import ModelError
from acclimate.classifiers.label_files import read_names

NAMES = ["dog", "sea lion", "no"]
FILES = [
    ("txt", "dog\nsea lion\nno\n\n"),
    ("txt", "dog, sea lion, no"),
    *(
        ("txt", f"2{between}no\n0{between}dog\n\n1{between}sea lion\n")
        for between in (
            " ",
            ",",
            ", ",
            ";",
            "\t",
            ":",
            ": ",
            " = ",
            " - ",
            ". ",
            ") ",
            ")",
            "|",
            " -> ",
        )
    ),
    *(("txt", f"no{between}2\ndog{between}0\nsea lion{between}1") for between in " ,\t:"),
    ("txt", "[dog, sea lion, no]"),
    ("txt", "[2] no\n[0] dog\n[1] sea lion"),
    ("txt", '"2": "no",\n"0": "dog",\n"1": "sea lion",'),
    ("csv", "name,count\ndog,3\nsea lion,1\nno,2"),
    ("txt", "3 no\n1 dog\n2 sea lion"),
    ("txt", "02 'no'\n00 'dog'\n01 'sea lion'"),
    ("txt", "{2: 'no',\n 0: 'dog',\n 1: \"sea lion\"}"),
    ("txt", "['dog',\n 'sea lion', 'no',]"),
    ("json", json.dumps(NAMES, indent=2)),
    ("json", '{"2": "no", "0": "dog", "1": "sea lion"}'),
    ("json", '{"no": 2, "dog": 0, "sea lion": 1}'),
    ("json", '{"2": ["n3", "no"], "0": ["n1", "dog"], "1": ["n2", "sea lion"]}'),
    ("json", '{"size": null, "id2label": {"2": "no", "0": "dog", "1": "sea lion"}}'),
    ("json", json.dumps([{"id": at, "name": NAMES[at]} for at in (2, 0, 1)])),
    ("yaml", "path: data\nnames:\n  2: no\n  0: dog\n  1: sea lion"),
    ("yml", "- dog\n- sea lion\n- no"),
    ("csv", "index,name\n2,no\n0,dog\n1,sea lion\n,\n"),
    ("csv", "Tier;Nr.\nno;2\ndog;0\nsea lion;1"),
    ("csv", '"Class Name"\n"dog"\n"sea lion"\n"no"'),
    ("csv", '"dog"\n"sea lion"\n"no"'),
    ("csv", "dog,\nsea lion,\nno,"),
    ("csv", ",0\n0,dog\n1,sea lion\n2,no"),
    ("csv", "label,name,images,note\n2,no,40,a\n0,dog,7,b\n1,sea lion,9,c"),
    ("csv", "wnid,name\nn1,dog\nn2,sea lion\nn3,no"),
    ("csv", "sep=;\nid;name\n2;no\n0;dog\n1;sea lion"),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")

    def read(text, suffix="txt", classes=3, **options):
        (path := folder / f"labels.{suffix}").write_text(text, **{"encoding": "utf-8"} | options)
        return read_names(path, classes)

    return read


@pytest.mark.parametrize(("suffix", "text"), FILES)
def test_each_form_gives_the_names_in_the_order_of_their_indices(read, suffix, text):
    assert read(text, suffix) == read(text, suffix, encoding="utf-8-sig", newline="\r\n") == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["2", "0", "1"],
        ["10 mm", "20 mm", "30 mm"],
        ["1 star", "2 stars", "3 stars"],
        ["grade 0", "grade 1", "grade 2"],
        ["12 mm bolt", "8 mm nut", "5 mm washer"],
        ["0-9", "10-19", "20-29"],
        ["0_dog", "1_cat", "2_cow"],
        ["label", "cap", "seal"],
        ["[background]", "cat", "dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "shark, Carcharodon"],
    ],
    ids=" | ".join,
)
def test_names_that_only_look_numbered_stay_whole(read, names):
    assert read("\n".join(names)) == names


@pytest.mark.parametrize("form", ["{1}", "{0} {1}", "{0},{1}", '{0},"{1}"', "{0}: {1}", "{0}\t{1}"])
def test_imagenets_names_with_their_commas_and_repeats(read, form):
    names = list(map(ImageNetInfo().index_to_description, range(1000)))
    assert read("\n".join(map(form.format, range(1000), names, strict=True)), classes=1000) == names


@given(
    st.lists(st.text("abcé日", min_size=1), min_size=2, max_size=12, unique=True).flatmap(
        lambda names: st.permutations(list(enumerate(names)))
    ),
    st.sampled_from([" ", ",", ": "]),
)
def test_the_order_of_numbered_lines_does_not_matter(read, pairs, between):
    text = "\n".join(f"{index}{between}{name}" for index, name in pairs)
    assert read(text, classes=len(pairs)) == [name for _, name in sorted(pairs)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 dog\n2 cat\n3 cow", "no index 1"),
        ("0,dog\n1,cat\n1,cow", "used twice"),
        ("id,name\n10,dog\n30,cat\n20,cow", "no index 0"),
        ("0,5 l\n1,0 l\n1,5 l", "as a JSON list"),
        ('{"1": 0, "2": 1, "3": 2}', "disagree"),
        ("1,0\n2,1\n3,2", "disagree"),
        ("0 dog\n1 other\n2 other", "names repeat"),
        ("0-dog\n2-ox\n1-cat", "out of order"),
        ("dog\n\ncat", "line 2 is blank"),
        ("0,dog\n1,\n2,cow", "no name"),
        ('["dog", "cat", "cow"', "Expecting"),
        ('{"dog": "Hund", "cat": "Katze"}', "indices"),
        ("id,en,de\n0,dog,Hund\n1,cat,Katze\n2,cow,Kuh", "which column"),
        (",id,name\n0,2,dog\n1,0,cat\n2,1,cow", "disagree"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(ModelError, match=cause):
        read(text)


def test_names_that_are_numbers(read):
    assert read('{"10": 1, "5": 0, "20": 2}') == read("0,5\n2,20\n1,10") == ["5", "10", "20"]
    assert read("index,name\n0,1\n1,2\n2,3") == ["1", "2", "3"]


def test_a_heading_is_not_taken_for_a_missing_class(read):
    with pytest.raises(ModelError, match="it has 2 names"):
        read("name\ndog\ncat", "csv")


def test_python_callers_can_give_either_mapping_but_no_set():
    assert read_names({2: "no", 0: "dog", 1: "sea lion"}, 3) == NAMES
    assert read_names({"no": 2, "dog": 0, "sea lion": 1}, 3) == NAMES
    with pytest.raises(ModelError, match="not a list"):
        read_names(set(NAMES), 3)
