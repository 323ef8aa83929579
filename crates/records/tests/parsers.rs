//! Framing and `tf.train.Example`, on good, unusual and damaged bytes.

use anyhow::Result;
use coord_records::example::{self, Builder, FeatureKind};
use coord_records::{FRAME_BYTES, Writer, records_in};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Debug, PartialEq)]
enum List {
    Bytes(Vec<Vec<u8>>),
    Floats(Vec<f32>),
    Int64s(Vec<i64>),
}

fn decode(payload: &[u8]) -> Result<Vec<(&str, List)>> {
    let mut decoded = Vec::new();
    for entry in example::features(payload) {
        let (name, feature) = entry?;
        // What the vectors hold beforehand must vanish.
        let (mut int64s, mut floats) = (vec![9], vec![9.0]);
        let list = match feature.kind() {
            FeatureKind::Int64 => feature.int64s(&mut int64s).map(|()| List::Int64s(int64s))?,
            FeatureKind::Float => feature.floats(&mut floats).map(|()| List::Floats(floats))?,
            FeatureKind::Bytes => {
                List::Bytes(feature.byte_strings()?.into_iter().map(Vec::from).collect())
            }
        };
        decoded.push((name, list));
    }
    Ok(decoded)
}

fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[number << 3 | 2, body.len() as u8], &body[..]].concat()
}

fn framed(payloads: &[Vec<u8>]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new());
    payloads.iter().for_each(|payload| writer.write(payload).unwrap());
    writer.into_inner()
}

#[test]
fn reads_unpacked_lists_swapped_fields_and_unknown_fields() {
    let int64s = field(3, &[&[0x08, 0x96, 0x01], &field(1, &[&[2, 3]]), &[0x08, 4]]);
    let floats = field(2, &[&[0x0d], &1.5f32.to_le_bytes()]);
    let bytes = field(1, &[&field(1, &[b"hi"])]);
    let entry = |name: &[u8], list: &[u8]| field(1, &[&field(2, &[list]), &field(1, &[name])]);
    let payload = [
        field(1, &[&entry(b"i", &int64s), &entry(b"f", &floats)]),
        field(9, &[b"unknown"]),
        field(1, &[&entry(b"b", &bytes)]),
    ];
    let expected = [
        ("i", List::Int64s(vec![150, 2, 3, 4])),
        ("f", List::Floats(vec![1.5])),
        ("b", List::Bytes(vec![b"hi".to_vec()])),
    ];
    assert_eq!(decode(&payload.concat()).unwrap(), expected);
}

#[test]
fn a_list_is_not_read_as_another_kind() {
    let payload = Builder::new().floats("x", &[1.0]).finish();
    let (_, feature) = example::features(&payload).next().unwrap().unwrap();
    assert!(feature.int64s(&mut Vec::new()).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn examples_come_back_as_they_were_built(
        name in "\\PC{0,150}",
        int64s in vec(prop_oneof![any::<i64>(), 0..200i64], 0..200),
        floats in vec(-1e9..1e9f32, 0..50),
    ) {
        let payload = Builder::new().int64s(&name, &int64s).floats("f", &floats).finish();
        let expected = [(&name[..], List::Int64s(int64s)), ("f", List::Floats(floats))];
        prop_assert_eq!(decode(&payload).unwrap(), expected);
    }

    #[test]
    fn a_cut_example_is_an_error(int64s in vec(any::<i64>(), 0..20), cut: prop::sample::Index) {
        let payload = Builder::new().int64s("x", &int64s).finish();
        prop_assert!(decode(&payload[..1 + cut.index(payload.len() - 1)]).is_err());
    }

    #[test]
    fn a_garbled_example_ends_at_its_first_error(
        changes in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut payload = Builder::new().int64s("i", &[1, -1, 300]).floats("f", &[1.0]).finish();
        for (place, byte) in changes {
            *place.get_mut(&mut payload) = byte;
        }
        let mut from_error = example::features(&payload).skip_while(Result::is_ok);
        let failed = from_error.next().is_some();
        prop_assert!(from_error.next().is_none());
        prop_assert!(decode(&payload).is_err() || !failed);
    }

    #[test]
    fn any_flipped_bit_stops_at_its_record(
        payloads in vec(vec(any::<u8>(), 0..40), 1..6),
        place: prop::sample::Index,
        bit in 0..8u8,
    ) {
        let mut block = framed(&payloads);
        prop_assert_eq!(records_in(&block).collect::<Result<Vec<_>>>().unwrap(), &payloads[..]);
        let place = place.index(block.len());
        block[place] ^= 1u8 << bit;
        let mut end = 0;
        let whole = payloads.iter().take_while(|payload| {
            end += payload.len() + FRAME_BYTES;
            end <= place
        });
        let expected: Vec<_> = whole.map(|payload| Some(&payload[..])).chain([None]).collect();
        prop_assert_eq!(records_in(&block).map(Result::ok).collect::<Vec<_>>(), expected);
    }
}
