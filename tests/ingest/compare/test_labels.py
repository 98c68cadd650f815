import msgspec
import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables.cells import BLANK
from jetfarm.ingest.tables.rows import Row


@pytest.mark.parametrize(
    ("cells", "labels", "index"),
    [
        ({"label": "1"}, {}, 1),
        ({"label": "1.0"}, {}, 1),
        ({" Gold  Label": " no "}, {"column": "gold label", "choices": [" yes", " no"]}, 1),
        ({"label": "no", "CHOICES ": '[" yes", " no"]'}, {}, 1),
        ({"label": "no", "choices": (" no", "no")}, {}, 0),
        ({"label": "1"}, {"choices": [" 0", " 1"]}, 1),
        ({"label": "1.0"}, {"choices": [" 1", " 2"], "reading": "text"}, 0),
        ({"label": msgspec.Raw(b'"1"')}, {"choices": [" 1", " 2"]}, 0),
        ({"label": 0.5}, {"choices": ["0.25", "0.5"]}, 1),
        ({"label": BLANK}, {}, None),
        ({"label": float("nan")}, {}, None),
        ({"other": "1"}, {}, None),
        ({"label": "1", "": "1"}, {"column": ""}, None),
    ],
)
def test_the_right_choice_is_read_from_any_formats_cells(cells, labels, index):
    assert Labels(**labels).expected(Row(1, cells), 2) == index


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"label": "1", "choices": '["1", "2"]'}, "--label-is"),
        ({"label": "2"}, "no index from 0 to 1"),
        ({"label": "a", "choices": "[a, b]"}, "does not list its choices"),
        ({"label": msgspec.Raw(b"NaN")}, "The column 'label' holds"),
    ],
)
def test_a_label_that_gives_no_one_choice_is_refused(cells, words):
    with pytest.raises(BadInput, match=words):
        Labels().expected(Row(1, cells), 2)
