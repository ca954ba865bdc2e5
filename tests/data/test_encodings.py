import pytest
from pydantic import ValidationError

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.errors import DataError

SAMPLES = [
    ("cp1252", ["José has 3 “apples”", "It costs €5 at the café"]),
    ("cp1252", ["Wie viele Äpfel hat Jürgen?", "Die Straße ist 5 km lang"]),
    ("cp1252", ["It is 20°C outside", "What is 8 ÷ 2?", "Add ½ and ¼ of Janet’s eggs"]),  # noqa: RUF001
    ("gb18030", ["小明有三个苹果", "一共有多少个学生"]),
    ("big5hkscs", ["小明有三個蘋果", "一共有多少個學生"]),
    ("cp932", ["りんごは全部で何個ありますか", "答えを求めなさい"]),
    ("cp949", ["사과는 모두 몇 개입니까", "답을 구하세요"]),
    ("cp1251", ["Сколько яблок у Маши?", "Найдите сумму чисел"]),  # noqa: RUF001
    ("cp1252", ["It costs £5", "Janet’s share is ½", "Give the area in m²"]),  # noqa: RUF001
]


def table(rows):
    return "".join(f"{row},7\r\n" for row in ["prompt", *rows])


def texts(prompts):
    return [prompt.messages[0]["content"] for prompt in prompts]


@pytest.mark.parametrize("ascii_rows", [0, 1000])
@pytest.mark.parametrize(("encoding", "rows"), SAMPLES)
def test_a_code_page_is_read_and_named(load, caplog, encoding, rows, ascii_rows):
    rows = ["What is the sum of 3 and 4?"] * ascii_rows + rows
    prompts = load(table(rows).encode(encoding), "excel.csv")
    assert (texts(prompts), prompts.encodings) == (rows, (encoding,))
    (notice,) = caplog.messages
    assert f"is read as {encoding}" in notice and "data.encoding" in notice


OTHER_CODE_PAGES = [
    ("cp1250", ["Oblicz długość boku trójkąta", "Ile jabłek zostało Małgosi?"]),
    ("cp1250", ["Kolik jablek má Jiří?", "Vypočítejte součet čísel"]),
    ("cp1257", ["Kiek obuolių turi Jonas?", "Apskaičiuokite skaičių sumą"]),
    ("cp1255", ["כמה תפוחים יש לדני", "חשב את סכום המספרים"]),
    ("cp874", ["มีแอปเปิ้ลทั้งหมดกี่ผล", "จงหาผลรวมของตัวเลข"]),
    ("koi8_r", ["Сколько яблок осталось?", "Найдите сумму чисел"]),
    ("mac_roman", ["Wie viele Äpfel hat Jürgen?", "Die Straße ist größer"]),
    ("cp850", ["Combien de pommes a Hélène?", "Le élève a déjà fini"]),
    ("euc_jp", ["りんごは全部で何個ありますか", "答えを求めなさい"]),
]


@pytest.mark.parametrize(("encoding", "rows"), OTHER_CODE_PAGES)
def test_another_code_page_is_refused_until_the_key_names_it(load, encoding, rows):
    content = table(rows).encode(encoding)
    with pytest.raises(DataError, match=r"a\.csv.*data\.encoding"):
        load(content, "a.csv")
    assert texts(load(content, "a.csv", encoding=encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("rows", [["a"], ['<meta charset="cp1251">'], ["小明有三个苹果" * 20] * 20])
def test_unicode_is_read_whatever_the_key_says(load, caplog, encoding, rows):
    for keys in ({}, {"encoding": "gbk"}):
        assert texts(load(table(rows).encode(encoding), "a.csv", max_prompt_length=999, **keys)) == rows
    assert load(table(rows).encode("utf-8-sig"), "a.csv").encodings == ()
    assert not caplog.messages


@pytest.mark.parametrize("rows", [["Plain words"], ["José"], ["José 🕵"], *(rows for _, rows in SAMPLES)])
def test_utf8_with_one_damaged_byte_is_never_taken_for_a_code_page(tmp_path, rows):
    clean, path, refused = table(rows).encode(), tmp_path / "a.csv", 0
    for index in range(len(table([])), len(clean)):
        for byte in (b"", b"?", b"\xe9", b"\x92"):
            damaged = clean[:index] + byte + clean[index + 1 :]
            if damaged.decode(errors="ignore").encode() != damaged:
                path.write_bytes(damaged)
                with pytest.raises(DataError, match=r"a\.csv, row .* is not utf-8; mend it, or set data\.encoding"):
                    list(read_files([str(path)], DataConfig()))
                refused += 1
    assert refused > 10


def test_joined_files_of_two_encodings_are_refused(load):
    with pytest.raises(DataError, match=r"row 2 .* is not utf-8"):
        load(table(["José"]).encode() + table(["Crème brûlée à emporter"]).encode("cp1252"), "a.csv")


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "José"), ("cp1250", "Oblicz długość"), ("gbk", "你好")])
def test_the_key_settles_the_code_page(load, caplog, encoding, text):
    prompts = load(table([text]).encode(encoding), "a.csv", encoding=encoding)
    assert (texts(prompts), prompts.encodings, caplog.messages) == ([text], (encoding,), [])


@pytest.mark.parametrize("name", ["excel", "hex"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValidationError, match=f"no text encoding '{name}'"):
        DataConfig(encoding=name)
