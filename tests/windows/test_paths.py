"""shard-tool under Wine makes, byte for byte, what it makes on Linux, however a path is written."""

import shutil

import programs
import pytest

SIZES = ["--shards=3", "--max_seq_length=32", "--dupe_factor=2"]
CORPUS = "我的 语料"
TEXTS = {"sample.txt": "a b.txt", "chinese.txt": "中文 (1).txt"}


def linux(*words):
    return programs.run(programs.command("shard-tool", *words))


def contents(folder):
    found = {it.name: it.read_bytes() for it in folder.iterdir()}
    assert found
    return found


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a corpus, and the vocabulary and shards that Linux makes of it."""
    folder = tmp_path_factory.mktemp("paths") / "工作 [1]"
    (folder / CORPUS).mkdir(parents=True)
    for sample, name in TEXTS.items():
        shutil.copy(programs.ROOT / "samples" / sample, folder / CORPUS / name)
    linux("vocab", folder / CORPUS, "--size=1500", "--output_file", folder / "vocab.txt")
    files = ["--input_file", folder / CORPUS, "--vocab_file", folder / "vocab.txt"]
    linux("create", *files, *SIZES, "--output_dir", folder / "shards")
    return folder


def create(wine, made, inputs, output, *more, **options):
    files = ["--input_file", inputs, "--vocab_file=vocab.txt", "--output_dir", output]
    return wine.run("shard-tool", "create", *files, *SIZES, *more, cwd=made, **options)


@pytest.mark.parametrize(
    "spelling",
    [
        "{corpus}",
        "{corpus}\\",
        r"{corpus}\*.txt",
        r".\{corpus}/*.txt",
        r"{corpus}\**\*.txt",
        r"{corpus}\a b.txt,{corpus}\中文 (1).txt",
        r"{corpus}\A B.TXT,{corpus}\..\{corpus}\中文 (1).txt",
        r"D:{corpus}\*.txt",
        r"D:\{parent}\工作 [1]\{corpus}",
        r"d:/{parent}/*/{corpus}/*.txt",
        r"\{parent}\*\{corpus}\*.txt",
        r"\\?\D:\{parent}\工作 [1]\{corpus}",
        r"\\?\D:\{parent}\*\{corpus}\*.txt",
    ],
)
def test_every_spelling_of_the_input_gives_the_shards_of_linux(wine, made, tmp_path, spelling):
    create(wine, made, spelling.format(corpus=CORPUS, parent=made.parent.name), tmp_path / "分 片")
    assert contents(tmp_path / "分 片") == contents(made / "shards")
    assert [it.name for it in tmp_path.iterdir()] == ["分 片"]


@pytest.mark.parametrize("spelling", ["{}\\", r"{}\.", r"\\?\{}", "{}" + "\\很长的 name" * 30])
def test_every_spelling_of_the_output_can_be_written_and_replaced(wine, made, tmp_path, spelling):
    output = spelling.format(wine.path(tmp_path / "分 片"))
    create(wine, made, CORPUS, output, "--random_seed=1")
    assert "--overwrite" in create(wine, made, CORPUS, output, status=2)[1]
    create(wine, made, CORPUS, output, "--overwrite")
    (manifest,) = tmp_path.rglob("manifest.json")
    assert contents(manifest.parent) == contents(made / "shards")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_notepad_saves_it_gives_the_same_shards(wine, made, tmp_path, encoding):
    (tmp_path / "text").mkdir()
    for name in TEXTS.values():
        text = (made / CORPUS / name).read_text()
        (tmp_path / "text" / name).write_text(text, encoding=encoding, newline="\r\n")
    create(wine, made, tmp_path / "text", tmp_path / "shards")
    assert contents(tmp_path / "shards") == contents(made / "shards")


def test_standard_input_is_read_as_it_is(wine, made, tmp_path):
    text = made / CORPUS / TEXTS["chinese.txt"]
    create(wine, made, "-", tmp_path / "piped", feed=text.read_bytes())
    files = ["--input_file", text, "--vocab_file", made / "vocab.txt"]
    linux("create", *files, *SIZES, "--output_dir", tmp_path / "named")
    assert contents(tmp_path / "piped") == contents(tmp_path / "named")


def test_the_other_commands_write_and_show_what_they_do_on_linux(wine, made, tmp_path):
    def work(run, folder):
        texts, vocabulary = made / CORPUS, folder / "词 表" / "tokenizer.json"
        run("vocab", texts, "--size=1500", "--output_file", folder / "vocab.txt")
        run("vocab", texts, "--size=600", "--kind=bpe", "--output_file", vocabulary)
        tokens = ["--tokenizer", vocabulary, "--layout=packed", "--output_dir", folder / "packed"]
        run("create", "--input_file", texts, "--shards=3", *tokens)
        googles = ["--vocab_file", folder / "vocab.txt", "--output_file", folder / "记 录.tfrecord"]
        run("create", "--input_file", texts, "--dupe_factor=1", *googles)
        run("split", texts, "--shards=2", "--output_dir", folder / "text pieces")
        run("split", made / "shards", "--shards=5", "--output_dir", folder / "pieces")
        run("verify", folder / "pieces", folder / "packed")
        files = filter(lambda it: it.is_file(), folder.rglob("*"))
        written = {str(it.relative_to(folder)): it.read_bytes() for it in files}
        return written, run("stats", folder / "packed")

    ours = work(lambda *words: wine.run("shard-tool", *words)[0], tmp_path / "on wine")
    assert ours == work(linux, tmp_path / "on linux")


def test_a_damaged_shard_is_named_as_windows_writes_it(wine, made, tmp_path):
    shutil.copytree(made / "shards", tmp_path / "分 片")
    shard = min((tmp_path / "分 片").glob("*.tfrecord"))
    shard.write_bytes(shard.read_bytes()[:-5])
    shown = wine.run("shard-tool", "verify", tmp_path / "分 片", status=1)
    assert wine.path(shard) in "".join(shown)


def test_a_data_sets_card_chooses_files_by_globs_with_forward_slashes(wine, made, tmp_path):
    data = tmp_path / "set/数据/more"
    shutil.copytree(made / CORPUS, data)
    (data / "other.md").write_text("This is no part of it.\n")
    card = "---\nconfigs:\n- config_name: default\n  data_files: 数据/*/*.txt\n---\n"
    (tmp_path / "set/README.md").write_text(card, newline="\r\n")
    create(wine, made, tmp_path / "set", tmp_path / "shards")
    assert contents(tmp_path / "shards") == contents(made / "shards")
