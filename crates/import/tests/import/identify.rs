//! Files and folders that are not the weights that their names suggest.

use std::fs;

use crate::{assert_fails, convert, copy_of, fixture};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";

#[test]
fn a_file_is_refused_by_what_it_is() {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("bert/vocab.txt", zip::write::SimpleFileOptions::default()).unwrap();
    let zip = zip.finish().unwrap().into_inner();
    for (name, real) in
        [("model.safetensors", "sharded/model-1.safetensors"), ("pytorch_model.bin", "zipped.bin")]
    {
        let real = fs::read(fixture(real)).unwrap();
        for (bytes, phrases) in [
            (LFS_POINTER, ["Git LFS pointer", "git lfs pull"]),
            (b"/annex/objects/SHA256E-s9--00.bin\n", ["git-annex pointer", "git annex get"]),
            (b"\n<!DOCTYPE html>\n<html>", ["HTML page", "/resolve/"]),
            (b"Entry not found", ["is text", "download the file again"]),
            (b"", ["is empty", "again"]),
            (&[0; 600], ["unfinished download", "again"]),
            (&real[..real.len() - 30], [name, "Download or copy it again"]),
            (b"GGUF\x03\0\0\0", ["GGUF", "that it was made from"]),
            (b"\x08\x07\x12\x07pytorch", ["ONNX", "that it was made from"]),
            (b"\x1f\x8b\x08\0", ["an archive", "Unpack"]),
            (&zip, ["zip archive", "Unpack"]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(name), bytes).unwrap();
            assert_fails(convert(folder.path()), &phrases);
        }
    }
}

#[test]
fn a_pointer_is_noticed_in_any_file_of_a_checkpoint() {
    for (folder, name) in [
        ("sharded", "model-2.safetensors"),
        ("sharded", "model.safetensors.index.json"),
        ("google", "bert_model.ckpt.index"),
        ("google", "bert_model.ckpt.data-00000-of-00001"),
    ] {
        let copy = copy_of(folder);
        fs::write(copy.path().join(name), LFS_POINTER).unwrap();
        assert_fails(convert(copy.path()), &[name, "Git LFS pointer"]);
    }
}

#[test]
fn a_folder_is_refused_by_what_it_holds() {
    for (names, phrase) in [
        (&["adapter_config.json", "adapter_model.safetensors"][..], "into owner/base with merge_"),
        (&["config.json", "model-q4.gguf"], "GGUF"),
        (&[".metadata", "__0_0.distcp"], "dcp_to_torch"),
        (&["zero_pp_rank_0_mp_rank_00_model_states.pt"], "zero_to_fp32.py"),
        (&["model-00001-of-00002.safetensors"], "without the .index.json"),
        (&["ckpt_1.pt", "ckpt_2.pt"], "ckpt_1.pt, ckpt_2.pt. Name the file"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            let text = r#"{"base_model_name_or_path": "owner/base"}"#;
            fs::write(folder.path().join(name), text).unwrap();
        }
        assert_fails(convert(folder.path()), &[phrase]);
    }
}

#[cfg(unix)]
#[test]
fn a_link_to_nothing_is_refused() {
    for (target, phrase) in [(".git/annex/objects/x", "git annex get"), ("../blobs/x", "cp -rL")] {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("model.safetensors");
        std::os::unix::fs::symlink(target, &link).unwrap();
        assert_fails(convert(folder.path()), &[phrase]);
        assert_fails(convert(&link), &[phrase]);
    }
}
