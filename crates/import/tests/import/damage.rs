//! Damage gives an error or, where a format has no checksum, no more than the file held.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;

use crate::{convert, copy_of, fixture, lmdb};

#[derive(Debug)]
struct Damage {
    /// A place, whether it is near the start of a page, a value and how often that is repeated.
    overwritten: Vec<(Index, bool, u8, usize)>,
    cut: Option<Index>,
}

fn damage() -> impl Strategy<Value = Damage> {
    let value = prop_oneof![any::<u8>(), Just(0), Just(0xff), 0..8_u8];
    let overwritten =
        prop::collection::vec((any::<Index>(), any::<bool>(), value, 1..9_usize), 1..4);
    (overwritten, prop::option::weighted(0.1, any::<Index>()))
        .prop_map(|(overwritten, cut)| Damage { overwritten, cut })
}

impl Damage {
    /// Returns the size that the file had.
    fn apply(&self, original: &Path, copy: &Path) -> usize {
        let mut bytes = fs::read(original).unwrap();
        let size = bytes.len();
        for &(place, in_header, value, count) in &self.overwritten {
            let place = place.index(size);
            let place = if in_header { place / 4096 * 4096 + place % 160 } else { place };
            bytes.iter_mut().skip(place).take(count).for_each(|byte| *byte = value);
        }
        fs::write(copy, &bytes[..self.cut.map_or(size, |cut| cut.index(size))]).unwrap();
        size
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: proptest::test_runner::RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tensorflow_checkpoint_is_never_misread(damage in damage(), in_index: bool) {
        let name = if in_index { "bert_model.ckpt.index" } else { "bert_model.ckpt.data-00000-of-00001" };
        let copy = copy_of("google");
        damage.apply(&fixture("google").join(name), &copy.path().join(name));
        if let Ok(weights) = convert(copy.path()) {
            prop_assert_eq!(weights, convert(&fixture("google")).unwrap());
        }
    }

    #[test]
    fn pytorch_files_and_safetensors_yield_no_more_than_they_held(
        damage in damage(),
        name in prop::sample::select(&["zipped.bin", "old.bin", "sharded/model-1.safetensors"][..]),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join(name.replace('/', "-"));
        let size = damage.apply(&fixture(name), &copy);
        for (_, _, values) in convert(&copy).unwrap_or_default().values() {
            prop_assert!(values.len() <= size);
        }
    }

    #[test]
    fn an_lmdb_file_never_loses_entries_in_silence(damage in damage(), version in 0..2) {
        let copy = tempfile::NamedTempFile::new().unwrap();
        damage.apply(&fixture(&format!("version-{version}.lmdb")), copy.path());
        if let Ok(texts) = lmdb::read(copy.path()) {
            // The transaction before the last one left the file empty.
            prop_assert!([0, 120].contains(&texts.len()));
        }
    }
}
