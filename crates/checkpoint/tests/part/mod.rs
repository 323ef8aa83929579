//! Checkpoints that several ranks write.

use std::fs;
use std::ops::Range;
use std::path::Path;

use coord_checkpoint::{
    Checkpoint, Counters, FILES, FilePart, Part, Receipt, TENSOR_FILES, Tensor, verify,
};
use coord_job::PieceSet;
use coord_os::files::Durability;
use serde_json::json;
use tempfile::tempdir;

use super::{PROGRESS, assert_says, fixture};

const SHAPE: &[usize] = &[4, 3];
const NAMES: [&[&str]; 2] = [&["dense.weight"], &["m.dense.weight", "v.dense.weight"]];
const COUNTERS: Option<Counters> =
    Some(Counters { updates: 6, loss_scale: None, loss_scale_age: 0, learning_rate: Some(0.001) });

fn values(name: &str) -> Vec<f32> {
    (0..12).map(|index| f32::from(name.as_bytes()[0]) + index as f32 / 16.0).collect()
}

/// Writes these rows of every tensor, each of which is a piece. With `transposed`, the writer
/// holds its rows as columns.
fn write_rows(dir: &Path, rows: Range<usize>, transposed: bool, values: fn(&str) -> Vec<f32>) {
    let shape = [rows.len(), 3];
    let own = |name: &&str| {
        let own = &values(name)[rows.start * 3..rows.end * 3];
        let column = |column| own.iter().skip(column).step_by(3).copied();
        if transposed { (0..3).flat_map(column).collect() } else { own.to_vec() }
    };
    let held: [Vec<Vec<f32>>; 2] = NAMES.map(|names| names.iter().map(own).collect());
    let file = |at: usize| FilePart {
        tensors: NAMES[at].iter().map(|&name| (name, SHAPE)).collect(),
        slices: (NAMES[at].iter().zip(&held[at]))
            .map(|(&name, values)| Tensor { name: name.into(), shape: &shape, values, transposed })
            .map(|tensor| (rows.start * 3, tensor))
            .collect(),
    };
    let part = Part {
        progress: PROGRESS,
        counters: COUNTERS,
        algorithms: Default::default(),
        config: &json!({"model_type": "bert"}),
        pieces: PieceSet::from_fn(4, |row| rows.contains(&row)),
        files: [file(0), file(1)],
    };
    part.write(dir, Durability::Cached).unwrap();
}

#[track_caller]
fn assert_completes_to_the_whole(dir: &Path) {
    let held: [Vec<_>; 2] = NAMES.map(|names| names.iter().map(|it| values(it)).collect());
    let tensors = |at: usize| {
        let tensor = |(&name, values): (&&str, _)| Tensor {
            name: name.into(),
            shape: SHAPE,
            values,
            transposed: false,
        };
        NAMES[at].iter().zip(&held[at]).map(tensor).collect()
    };
    let checkpoint = Checkpoint {
        progress: PROGRESS,
        counters: COUNTERS,
        algorithms: Default::default(),
        config: &json!({"model_type": "bert"}),
        weights: tensors(0),
        optimizer: tensors(1),
    };
    let whole = tempdir().unwrap();
    checkpoint.write(whole.path()).unwrap();

    let receipt = Receipt::of_folder(dir).unwrap();
    assert!(receipt.pieces.is_all());
    receipt.complete(dir).unwrap();
    assert_eq!(verify(dir).unwrap(), PROGRESS.step);
    for name in FILES {
        let [found, expected] = [dir, whole.path()].map(|dir| fs::read(dir.join(name)).unwrap());
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
fn parts_that_are_written_at_once_make_the_bytes_of_a_whole_checkpoint() {
    let dir = tempdir().unwrap();
    std::thread::scope(|scope| {
        for rows in [3..4, 0..1, 1..3] {
            scope.spawn(|| write_rows(dir.path(), rows, false, values));
        }
    });
    assert_completes_to_the_whole(dir.path());
}

#[test]
fn two_holders_of_the_same_pieces_may_write_them_at_once() {
    let dir = tempdir().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..300).for_each(|_| write_rows(dir.path(), 0..4, false, values)));
        }
    });
    assert_completes_to_the_whole(dir.path());
}

#[test]
fn rows_that_are_held_as_columns_are_written_as_rows() {
    let dir = tempdir().unwrap();
    write_rows(dir.path(), 0..2, true, values);
    write_rows(dir.path(), 2..4, true, values);
    assert_completes_to_the_whole(dir.path());
}

#[test]
fn a_hole_leaves_no_manifest() {
    for (rows, byte) in [([0..1, 2..4], 12), ([0..1, 1..3], 36)] {
        let dir = tempdir().unwrap();
        rows.into_iter().for_each(|rows| write_rows(dir.path(), rows, false, values));
        let receipt = Receipt::of_folder(dir.path()).unwrap();
        assert!(!receipt.pieces.is_all());
        let hole = format!("byte {} of {}", receipt.files[0].bytes - 48 + byte, TENSOR_FILES[0]);
        assert_says(receipt.complete(dir.path()).unwrap_err(), &["no rank has written", &hole]);
        assert_says(verify(dir.path()).unwrap_err(), &["cannot read", "checkpoint.json"]);
    }
}

#[test]
fn a_second_copy_adds_nothing_and_must_be_the_same() {
    let receipt = |rows, values| {
        let dir = tempdir().unwrap();
        write_rows(dir.path(), rows, false, values);
        Receipt::of_folder(dir.path()).unwrap()
    };
    let mut all = receipt(0..2, values);
    assert_eq!(all.merge(&receipt(0..2, values)).unwrap(), [[], []]);
    // The headers are known already.
    assert_eq!(all.merge(&receipt(2..4, values)).unwrap().map(|new| new.len()), [1, 2]);
    assert_says(all.merge(&receipt(2..4, |_| vec![0.0; 12])).unwrap_err(), &["copies", "differ"]);
}

#[test]
fn receipts_of_version_1_still_open_and_later_ones_are_refused() {
    let dir = tempdir().unwrap();
    for entry in fs::read_dir(fixture("part-version-1")).unwrap().flatten() {
        fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
    }
    assert_completes_to_the_whole(dir.path());
    let text = String::from_utf8(Receipt::of_folder(dir.path()).unwrap().to_json()).unwrap();
    let later = text.replace("\"format_version\":1", "\"format_version\":2");
    assert_says(Receipt::from_json(later.as_bytes()).unwrap_err(), &["upgrade coord"]);
}
