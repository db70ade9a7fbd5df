"""Tables as they are published: without a header, between spaces, in other formats."""

import re
import shlex
import zipfile

import numpy as np
import pytest
import xlwt

from bdlrun.cli.composition import compose_config
from bdlrun.data import load_dataset
from bdlrun.data.own.table.formats import FileOptions, text_encoding, text_lines
from bdlrun.errors import UsageError
from bdlrun.preprocessing.scaling import fit_scaling
from tests.data.tables import HEADER, ROWS, as_csv, load, save, save_workbook, whole

RANDOM = np.random.default_rng(0)
VALUES = [[3, 140, 0, 27.5], *np.c_[RANDOM.integers(200, size=(29, 3)), RANDOM.random(29)].tolist()]
VALUES = [[*map(int, row[:3]), round(row[3], 4)] for row in VALUES]
FRACTIONS = RANDOM.normal(size=(30, 3)).round(4).tolist()
SIZES = [[i + 0.5, 150 + 7 * i % 40, ("yes", "no")[i % 2]] for i in range(30)]
COMMAS = as_csv(VALUES)


def assert_has_rows(dataset, rows):
    assert whole(dataset) == sorted(rows)


@pytest.mark.parametrize(
    "content",
    [
        COMMAS,
        as_csv(VALUES, ";").replace(".", ","),
        as_csv(VALUES, " ").replace(".", ","),
        as_csv(VALUES, end=",\n"),
        "Table 4\n\n" + COMMAS,
        "A title of words\n" + as_csv(VALUES, "\t"),
        "# made from the 4 columns of a survey\n" + COMMAS,
        "".join(f"{a:5} {b:6}\t{c:4}  {d:<8}\r\n" for a, b, c, d in VALUES),
        COMMAS.replace(",", " \t"),
        COMMAS.replace(",", "\t").replace("\t1", "\t\t1"),
    ],
    ids=range(10),
)
def test_without_a_header_no_row_is_lost(content, tmp_path):
    dataset = load(save(tmp_path / "t.data", content), "4")
    assert (dataset.feature_names, dataset.preprocessor.target_name) == (("1", "2", "3"), "4")
    assert_has_rows(dataset, VALUES)


def test_a_workbook_without_a_header(tmp_path):
    path = save_workbook(tmp_path / "t.xlsx", about=[["name", "note"], ["a", "b"]], data=VALUES)
    assert_has_rows(load(path, "4"), VALUES)


def test_a_first_row_with_gaps_or_only_labels_is_no_header(tmp_path):
    assert len(whole(load(save(tmp_path / "t.csv", [[1.5, "", ""], *FRACTIONS]), "1"))) == 31
    labels = [["ab"[i % 2], "cde"[i % 3], "fg"[i // 15]] for i in range(30)]
    assert len(whole(load(save(tmp_path / "t.csv", labels), "3"))) == 30
    with pytest.raises(UsageError, match="columns are 'x', 'y', 'z'"):
        load(save(tmp_path / "t.csv", [list("xyz"), *labels]), "3")


def test_a_target_is_a_position_even_if_the_first_row_holds_that_number(tmp_path):
    dataset = load(save(tmp_path / "t.csv", VALUES), "3", task="regression")
    assert_has_rows(dataset, [[a, b, d, c] for a, b, c, d in VALUES])


@pytest.mark.parametrize(
    ("rows", "target", "columns"),
    [
        (VALUES, "0", "'1', '2', '3', '4'. It has no header"),
        (VALUES, "140", "'1', '2', '3', '4'"),
        (SIZES, "yes", "'1', '2', '3'"),
        ([["age", "height", "bought"], *SIZES], "yes", "'age', 'height', 'bought'"),
        ([["age", "height", "bought"], *SIZES], "150", "'age', 'height', 'bought'"),
        ([["age", "height", "bought"], [1, 2, "once"], *SIZES], "once", "'age', 'height'"),
        ([["age", "height", "bought"], *SIZES, [1, 2, "once"]], "once", "'age', 'height'"),
        ([[0, 1, 2], *FRACTIONS], "3", "'0', '1', '2'"),
    ],
    ids=range(8),
)
def test_an_unknown_target_is_refused_with_the_real_columns(rows, target, columns, tmp_path):
    with pytest.raises(UsageError, match=f"no column '{target}'.*columns are {columns}"):
        load(save(tmp_path / "t.csv", rows), target)


@pytest.mark.parametrize(
    "names",
    [(0, 1, 2), (1, 2, 3), (2018, 2019, 2020), (2020, 2010, 1995), (7, 3, "y"), ("x", 400, 410)],
)
@pytest.mark.parametrize("rows", [FRACTIONS, [[9 * i % 31, 50 - i, 3 * i] for i in range(30)]])
def test_numbers_can_be_names(names, rows, tmp_path):
    path = save(tmp_path / "t.csv", [names, *rows])
    assert_has_rows(load(path, str(names[2])), rows)


@pytest.mark.parametrize("title", [["Exported", "today"], ["Samples", 30]])
@pytest.mark.parametrize("names", [(1990, 1995), (0, 1), (400, "y"), ("x", 410)])
@pytest.mark.parametrize("labels", [False, True])
def test_numbers_are_names_under_a_title_as_wide_as_the_table(title, names, labels, tmp_path):
    rows = [[("no", "yes")[i % 2] if labels else a, b] for i, (a, b, _) in enumerate(FRACTIONS)]
    plain = load(save(tmp_path / "a.csv", [names, *rows]), str(names[1]))
    titled = load(save(tmp_path / "b.csv", [title, names, *rows]), str(names[1]))
    assert (titled.fingerprint, len(whole(titled))) == (plain.fingerprint, 30)


def test_a_position_for_a_target_makes_no_header_of_the_first_values(tmp_path):
    with pytest.raises(UsageError, match="columns are 'a', 'b', 'c'"):
        load(save(tmp_path / "t.csv", [["a", "b", "c"], [1, 2, 3], *FRACTIONS]), "3")


def test_an_unclear_first_row_on_another_sheet_does_not_matter(tmp_path):
    other, data = [["x", 7, 3, 5], *VALUES], [["a", "b", "y"], *FRACTIONS]
    assert_has_rows(
        load(save_workbook(tmp_path / "t.xlsx", other=other, data=data), "y"), FRACTIONS
    )


def test_formulas_give_their_saved_results(tmp_path):
    rows = [[a, b, f"={c}" if i in (7, 20) else c] for i, (a, b, c) in enumerate(FRACTIONS)]
    unsaved = save_workbook(tmp_path / "unsaved.xlsx", data=[["a", "b", "y"], *rows])
    with zipfile.ZipFile(unsaved) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as copy:
        for name in source.namelist():
            content = re.sub(
                rb"<f>(.*?)</f><v ?(/>|></v>)", rb"<f>\1</f><v>\1</v>", source.read(name)
            )
            copy.writestr(name, content)
    assert_has_rows(load(tmp_path / "t.xlsx", "y"), FRACTIONS)


def test_the_user_settles_an_unclear_first_row(tmp_path):
    rows = [[i + 1, i + 2, i + 3] for i in range(30)]
    path = save(tmp_path / "t.csv", rows)
    with pytest.raises(UsageError, match=r"dataset\.header=true or dataset\.header=false"):
        load(path, "3")
    assert_has_rows(load(path, "3", header=False), rows)
    assert_has_rows(load(path, "3", header=True), rows[1:])


def test_a_test_file_without_a_header_needs_the_same_width(tmp_path):
    train, test = save(tmp_path / "a.csv", VALUES), save(tmp_path / "b.csv", [[1, 2, 3, 4]])
    assert load(train, "4", test_path=str(test)).test.inputs.tolist() == [[1, 2, 3]]
    with pytest.raises(UsageError, match=r"5 columns.*by position"):
        load(train, "4", test_path=str(save(test, [[9, 1, 2, 3, 4]])))


@pytest.mark.parametrize("top", ['x "home town" y', '# x "home town" y', "rows"])
def test_spaces_with_quoted_text(top, tmp_path):
    lines = [f'  {i}.25\t "{("New York", "Bern")[i % 2]}"   {i}.5 ' for i in range(30)]
    if top == "rows":  # as R writes them
        top, lines = '"x" "home town" "y"', [f'"{i + 1}"{line}' for i, line in enumerate(lines)]
    dataset = load(save(tmp_path / "t.txt", "\n".join([top, *lines])), "y")
    assert dataset.feature_names == ("x", "home town=Bern", "home town=New York")
    assert_has_rows(dataset, [[i + 0.25, i % 2, 1 - i % 2, i + 0.5] for i in range(30)])


def test_rows_that_end_in_a_tab_are_not_taken_for_rows_with_names(tmp_path):
    rows = [[i, i % 4, i + 0.5] for i in range(30)]
    path = save(tmp_path / "t.tsv", "a\tb\ty\n" + as_csv(rows, "\t", "\t\n"))
    assert_has_rows(load(path, "y"), rows)


def test_a_gap_between_spaces_shifts_no_cell(tmp_path):
    with pytest.raises(UsageError, match=r"Row 31.*2 cells"):
        load(save(tmp_path / "t.txt", as_csv([*FRACTIONS, [1.5, "", 2.5]], " ")), "3")


@pytest.mark.parametrize("name", ["boston", "concrete", "energy", "naval", "wine", "yacht"])
def test_the_uci_files_as_they_are(name, real_data):
    path = real_data("uci") / f"uci/standard/{name}/data/data.txt"
    rows = np.loadtxt(path)
    assert_has_rows(load(path, str(rows.shape[1]), task="regression"), rows.tolist())


def test_arff(tmp_path):
    top = "% 50% more\n@RELATION r\n@attribute 'the x' real\n@attribute h integer\n"
    content = top + "@attribute y {yes,no}\n@data\n" + as_csv(SIZES)
    dataset = load(save(tmp_path / "t", content), "y")
    assert (dataset.feature_names, dataset.class_names) == (("the x", "h"), ("no", "yes"))
    assert_has_rows(dataset, [[x, h, y == "yes"] for x, h, y in SIZES])
    with pytest.raises(UsageError, match=r"ARFF.*CSVSaver"):
        load(save(tmp_path / "t", content.replace("{yes,no}", "string")), "y")


def test_libsvm_omits_zeros_in_either_file(tmp_path):
    lines = [f"{i}.5 1:{i}" + " 7:2.5" * (i % 2) for i in range(30)]
    train, test = save(tmp_path / "a", "\n".join(lines)), save(tmp_path / "b", "1.5 1:4\n")
    assert_has_rows(load(train, "label"), [[i, 2.5 * (i % 2), i + 0.5] for i in range(30)])
    assert load(train, "label", test_path=str(test)).test.inputs.tolist() == [[4, 0]]
    with pytest.raises(UsageError, match="LIBSVM"):
        load(save(train, "1 2:1 1:1\n"), "label")


def test_xls(tmp_path):
    book, path = xlwt.Workbook(), tmp_path / "t.xls"
    book.add_sheet("empty")
    sheet = book.add_sheet("data", cell_overwrite_ok=True)
    for number, row in enumerate([HEADER, *ROWS]):
        for place, cell in enumerate(row):
            sheet.write(number, place, str(cell) if place == 1 else cell)
    book.save(path)
    assert load(path).fingerprint == load(save(tmp_path / "t.csv", [HEADER, *ROWS])).fingerprint
    sheet.write(6, 2, "big")
    book.save(path)
    with pytest.raises(UsageError, match=r"'area'.*'big' in row 7"):
        load(path)


def test_another_encoding_can_be_named(tmp_path):
    towns = ("Москва", "Казань")
    rows = [["город", "price"], *([towns[i % 2], i + 0.5] for i in range(30))]
    path = save(tmp_path / "t.csv", as_csv(rows).encode("cp1251"))
    for encoding in ("utf-8", "no-such-codec"):
        with pytest.raises(UsageError, match=r"dataset\.encoding="):
            load(path, encoding=encoding)
    assert load(path, encoding="cp1251").preprocessor.encoding.inputs[0].categories == sorted(towns)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("plain_rows", [0, 1200])
def test_a_long_file_is_decoded_by_its_accents(encoding, plain_rows, tmp_path):
    """The plain rows fill more than the megabyte that the encoding is judged by."""
    content = f"Bern,{'x' * 1000}\n" * plain_rows + "Zürich,1\nBern,2\n" * 100
    path, options = save(tmp_path / "t.csv", content.encode(encoding)), FileOptions()
    assert "".join(text_lines(path, text_encoding(path, options), options)) == content


def test_utf8_full_of_signs_is_not_taken_for_another_encoding(tmp_path):
    path = save(tmp_path / "t.csv", "price;€5;area\n3.254;12°C;3.255")
    assert text_encoding(path, FileOptions()) == "utf-8"


@pytest.mark.parametrize("word", ["Å", "£3,50", "½", "12°C", "Größe", "ação"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_files_full_of_signs_are_decoded(word, encoding, tmp_path):
    content = f"x;{word}\n" + f"{word};{word}\n" * 5
    path, options = save(tmp_path / "t.csv", content.encode(encoding)), FileOptions()
    assert "".join(text_lines(path, text_encoding(path, options), options)) == content


def with_column(tmp_path, labels, **keys):
    rows = [[labels[i % len(labels)], i / 7, i + 0.5] for i in range(120)]
    return load(save(tmp_path / "t.csv", [["g", "x", "price"], *rows]), **keys)


@pytest.mark.parametrize(
    ("labels", "features"),
    [
        (["1. North"], []),
        (["1. Klasse", "2. Klasse"], ["g=1. Klasse", "g=2. Klasse"]),
        (["1. Male"] * 5 + ["other"], ["g=1. Male", "g=other"]),
        (["5. kg", "5.5 kg"], ["g"]),
        (["AA", "Aa", "aa"], ["g=AA", "g=Aa", "g=aa"]),
        (["AaBb", "AABb", "none"], ["g=AABb", "g=AaBb", "g=none"]),
        (["X", "x"], ["g=X", "g=x"]),
        (["AA"] * 119 + ["aa"], []),
        (["M", "m", "F", "f"], ["g=F", "g=M"]),
        (["Yes", "yes", "No", "no"], ["g=No", "g=Yes"]),
    ],
)
def test_what_is_a_label_and_which_are_the_same(labels, features, tmp_path):
    assert list(with_column(tmp_path, labels).feature_names) == [*features, "x"]


def test_merged_labels_are_reported_with_the_key_that_parts_them(tmp_path):
    labels = ["mW", "MW", "kW"]
    notes = "\n".join(with_column(tmp_path, labels).notes)
    assert "'MW' = 'mW'. 'dataset.exact_labels=[\"g\"]' keeps them apart" in notes
    assert with_column(tmp_path, labels, exact_labels="g").feature_names[:2] == ("g=MW", "g=kW")
    classes = with_column(tmp_path, labels, target="g", exact_labels="g").class_names
    assert classes == ("MW", "kW", "mW")
    assert with_column(tmp_path, ["AA", "Aa", "aa"], target="g").class_names == ("AA", "Aa", "aa")


def test_a_column_is_constant_up_to_rounding_but_no_further(tmp_path):
    dataset = with_column(tmp_path, [0.3, 0.1 + 0.2])
    assert dataset.preprocessor.input_scaling.std[0] == 1
    assert "'g' is the same in all training rows." in dataset.notes
    assert with_column(tmp_path, [1.7e9, 1.7e9 + 0.001]).preprocessor.input_scaling.std[0] < 0.001


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_large_whole_numbers_are_not_constant(dtype):
    assert fit_scaling(np.array([2 * 10**15, 2 * 10**15 + 4], dtype)).std == 2


def test_names_and_codes_are_left_out_and_listed(tmp_path):
    rows = [
        [f"Mr {i}x", f"PC {i // 2}" if i % 4 == 0 else 9000 + i // 2, f"C{i % 110}", i / 7, i % 2]
        for i in range(300)
    ]
    path = save(tmp_path / "t.csv", [["name", "ticket", "cabin", "fare", "y"], *rows])
    dataset = load(path, "y")
    assert dataset.feature_names == ("fare",)
    assert all(f"Left out '{name}'" in str(dataset.notes) for name in ("name", "ticket", "cabin"))


def test_one_refusal_names_every_column_and_its_keys_settle_them(tmp_path):
    header = ["doors", "post code's", "area", "mass", "far", "note", "y"]
    rows = [
        [doors, f"0{i % 4}", i or "ask", f"{i + 1},250", i or "inf", i, i % 6 + 3]
        for i, doors in enumerate(["2", "4", "5more"] * 14)
    ]
    path = save(tmp_path / "t.csv", [header, *rows])
    keys = ["dataset=table", f"dataset.path={path}", "dataset.target=y", "dataset.ignore=note"]
    with pytest.raises(UsageError) as refusal:
        load_dataset(compose_config(keys).dataset, tmp_path)
    *causes, remedy = str(refusal.value).splitlines()
    for name, cause in zip((*header[:5], "y"), causes, strict=True):
        assert repr(name) in cause
    added = shlex.split(remedy.partition("add: ")[2])
    dataset = load_dataset(compose_config(keys + added).dataset, tmp_path)
    assert [column.name for column in dataset.preprocessor.encoding.inputs] == header[:4]


def test_no_keys_are_offered_where_only_the_file_can_be_mended(tmp_path):
    with pytest.raises(UsageError, match="'inf' in row 32") as refusal:
        load(save(tmp_path / "t.csv", [["a", "b", "y"], *FRACTIONS, [1, 2, "inf"]]), "y")
    assert "dataset.ignore" not in str(refusal.value)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ["дождь", "солнечно"]),
        ("koi8-r", ["дождь", "солнечно"]),
        ("cp866", ["Казань", "Москва"]),
        ("gb18030", ["下雨", "晴天"]),
        ("gb18030", ["女", "男"]),
        ("big5hkscs", ["台中市", "高雄市"]),
    ],
)
def test_a_russian_or_chinese_code_page_is_asked_for(encoding, labels, tmp_path):
    rows = [[i + 0.5, labels[i % 2], ("north", "south")[i % 3 == 0]] for i in range(60)]
    path = save(tmp_path / "t.csv", as_csv([["wind", "y", "side"], *rows]).encode(encoding))
    with pytest.raises(UsageError, match=rf"'{labels[0]}' in {encoding}.*dataset\.encoding="):
        load(path, "y")
    assert load(path, "y", encoding=encoding).class_names == tuple(labels)


@pytest.mark.parametrize("name", ["Temperature (°C)", "µg/m³", "Größe", "Preço (€)", "população"])
def test_one_western_name_above_many_numbers_is_no_question(name, tmp_path):
    path = save(tmp_path / "t.csv", as_csv([[name, "b", "y"], *FRACTIONS * 20]).encode("cp1252"))
    assert load(path, "y").feature_names == (name, "b")
