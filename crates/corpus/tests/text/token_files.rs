//! Files of token ids.

use std::fs;

use coord_corpus::text::{InputFormat, Text, TextOptions};

use crate::LONG;
use crate::rig::{assert_refused, documents, documents_with, drain, format, spell};

fn stored(ids: &[u32], width: usize) -> Vec<u8> {
    ids.iter().flat_map(|&id| u64::from(id).to_le_bytes().into_iter().take(width)).collect()
}

fn many_ids() -> Vec<u32> {
    (0..LONG as u32 / 3).map(|number| number * 31 % 50_257).collect()
}

#[test]
fn headerless_ids_need_their_width() {
    let (ids, narrow, wide) =
        (many_ids(), format(InputFormat::Uint16), format(InputFormat::Uint32));
    assert!(documents_with("f.bin", stored(&ids, 2), &narrow).unwrap() == [spell(&ids)]);
    assert!(documents_with("f.bin", stored(&ids, 4), &wide).unwrap() == [spell(&ids)]);
    for name in ["f.bin", "f.dat", "f"] {
        assert_refused(documents(name, stored(&ids, 2)), "--input_format uint16");
    }
    assert_refused(documents("song.mp3", stored(&ids, 2)), "not text; leave it out");
    assert_refused(documents_with("f.bin", stored(&ids, 2), &wide), "--input_format uint16");
    assert_refused(documents_with("f.bin", stored(&ids, 4), &narrow), "--input_format uint32");
    assert_refused(documents_with("f.bin", stored(&ids, 8), &wide), "64 bits");
    assert_refused(documents_with("f.bin", &stored(&ids, 2)[1..], &narrow), "ends inside an id");
}

#[test]
fn llmcs_header_gives_the_width_and_the_count() {
    let ids = many_ids();
    for (magic, version, width) in [(20240520, 1, 2), (20240801, 7, 4)] {
        let header = [&[magic, version, ids.len() as u32][..], &[0; 253]].concat();
        let bytes = [stored(&header, 4), stored(&ids, width)].concat();
        assert!(documents("f.bin", &bytes).unwrap() == [spell(&ids)]);
        assert_refused(documents("f.bin", &bytes[..2000]), "its header says 100000");
    }
}

#[test]
fn megatrons_documents_are_runs_of_its_sequences() {
    let folder = tempfile::tempdir().unwrap();
    let [bin, idx] = ["f.bin", "f.idx"].map(|name| folder.path().join(name));
    let read = |path| Text::open(path, &TextOptions::default()).and_then(drain);
    let sequences = [vec![1, 2], vec![3], vec![], many_ids(), vec![4]];
    let lengths = sequences.each_ref().map(|ids| ids.len() as u32);
    for (code, width) in [(8, 2), (4, 4), (5, 8)] {
        let offsets =
            [0, 1, 2, 3, 4].map(|count| lengths[..count].iter().sum::<u32>() * width as u32);
        let index = [
            b"MMIDIDX\0\0".to_vec(),
            stored(&[1], 8),
            vec![code],
            stored(&[5, 5], 8),
            stored(&lengths, 4),
            stored(&offsets, 8),
            stored(&[0, 2, 2, 4, 5], 8),
        ];
        fs::write(&idx, index.concat()).unwrap();
        fs::write(&bin, stored(&sequences.concat(), width)).unwrap();
        for path in [&bin, &idx] {
            assert!(read(path).unwrap() == ["#1#2#3", &spell(&many_ids()), "#4"]);
        }
    }
    fs::write(&bin, stored(&[1, 2], 8)).unwrap();
    assert_refused(read(&bin), "do not match");
    fs::remove_file(&bin).unwrap();
    assert_refused(read(&idx), "f.bin cannot be read");
}
