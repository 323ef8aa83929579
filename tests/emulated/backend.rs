//! The CUDA backend and NCCL as libraries, on the stand-ins.

use std::time::Duration;

use anyhow::Result;
use bytemuck::Pod;
use coord_collective::nccl::{self, Nccl};
use coord_collective::{Collective, Exchange};
use coord_compute::ops::{Classify, ClassifyGrads, GatherRows, LinearShape, Store};
use coord_compute::reference::Reference;
use coord_compute::{Backend, Buffer, Limits};
use coord_cuda::CudaBackend;
use coord_job::Precision;

use crate::ranks::{PATIENT, failure, from_rank_0, on_cards, on_ranks};

fn join(backend: &CudaBackend, rank: usize, ranks: usize, deadline: Duration) -> Result<Nccl> {
    Nccl::connect(
        backend,
        &from_rank_0(rank, "id", nccl::unique_id)?,
        rank,
        ranks,
        deadline,
        Default::default(),
    )
}

fn put<T: Pod>(backend: &mut dyn Backend, values: &[T]) -> Result<Buffer> {
    let buffer = backend.allocate(values.len())?;
    backend.upload(bytemuck::cast_slice(values), &buffer)?;
    Ok(buffer)
}

fn get(backend: &mut dyn Backend, buffer: &Buffer) -> Result<Vec<f32>> {
    let mut values = vec![0.0; buffer.len()];
    backend.download(buffer, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

/// The totals and gradients of more rows than the backend holds logits for.
fn classify_many_rows(backend: &mut dyn Backend) -> Result<Vec<f32>> {
    let shape @ LinearShape { rows, inputs, outputs } =
        LinearShape { rows: 2100, inputs: 3, outputs: 5 };
    backend.reserve(&Limits {
        rows,
        width: inputs,
        sequences: 1,
        sequence_length: 1,
        heads: 1,
        head_size: 1,
        position_bias: true,
        classified_rows: rows,
        classes: outputs,
    })?;
    let wave = |len: usize| (0..len).map(|at| (at as f32).sin() + 1.0).collect::<Vec<_>>();
    let results = backend.allocate(22 + rows * inputs)?;
    let op = Classify {
        shape,
        input: &put(backend, &wave(rows * inputs))?,
        weight: &put(backend, &wave(outputs * inputs))?,
        bias: Some(&put(backend, &wave(outputs))?),
        labels: &put(backend, &(0..rows as u32).map(|row| row % 5).collect::<Vec<_>>())?,
        row_weights: &put(backend, &wave(rows))?,
        totals: &results.slice(0..2),
        grads: Some(ClassifyGrads {
            scale: 0.5,
            z_loss: 0.0,
            bias_grad: Some(&results.slice(2..7)),
            weight_grad: &results.slice(7..22),
            input_grad: &results.slice(22..results.len()),
        }),
    };
    backend.classify(op)?;
    get(backend, &results)
}

#[test]
fn a_classifier_works_through_its_rows_in_parts() {
    on_ranks(1, |_| {
        let expected = classify_many_rows(&mut Reference::default())?;
        let found = classify_many_rows(&mut CudaBackend::new(0)?)?;
        for (found, expected) in found.into_iter().zip(expected) {
            assert!((found - expected).abs() < 1e-4 * (expected.abs() + 0.1), "{found} {expected}");
        }
        Ok(())
    });
}

#[test]
fn mistakes_are_errors() {
    on_ranks(1, |_| {
        assert!(failure(CudaBackend::new(3)).contains("no GPU 3: CUDA sees 3"));
        let gpu = &mut CudaBackend::new(0)?;
        assert!(failure(gpu.allocate(1 << 30)).contains("cannot allocate 4096 MiB"));
        assert!(failure(gpu.zero(&Reference::default().allocate(1)?)).contains("not on a GPU"));
        assert!(failure(gpu.zero(&CudaBackend::new(1)?.allocate(1)?)).contains("another GPU"));
        let table = &gpu.allocate(4)?;
        let indices = &put(gpu, &[4])?;
        let output = &gpu.allocate(1)?;
        gpu.gather_rows(GatherRows { width: 1, table, indices, output, store: Store::Add })?;
        assert!(failure(get(gpu, output)).contains("beyond the rows of its table"));
        assert!(
            failure(Nccl::connect(gpu, &[0; 5], 0, 2, PATIENT, Default::default()))
                .contains("128 bytes")
        );
        Ok(())
    });
}

#[test]
fn ranks_sum_and_broadcast_after_the_backends_work() {
    on_ranks(3, |rank| {
        let gpu = &mut CudaBackend::new(rank)?;
        let mut peers = join(gpu, rank, 3, PATIENT)?;
        let values = put(gpu, &(0..70_000).map(|at| (at + rank) as f32).collect::<Vec<_>>())?;
        // Nothing waits for this but the all-reduce, and the stand-in runs it no sooner.
        gpu.zero(&values.prefix(rank))?;
        peers.start(Exchange::AllReduce(Precision::F32), &values.prefix(1001))?;
        peers.start(Exchange::AllReduce(Precision::F32), &values.slice(1001..70_000))?;
        peers.wait()?;
        let sums = [0.0, 3.0].into_iter().chain((2..70_000).map(|at| (3 * at + 3) as f32));
        assert!(get(gpu, &values)?.into_iter().eq(sums));

        let mut counters = [rank as u64 + 1; 600];
        counters[599] = u64::MAX;
        peers.sum_counters(&mut counters)?;
        assert_eq!((&counters[..599], counters[599]), (&[6; 599][..], u64::MAX - 2));

        let state = put(gpu, &[rank as f32; 9])?;
        peers.broadcast(&state, 1)?;
        assert_eq!(get(gpu, &state)?, [1.0; 9]);
        Ok(())
    });
}

#[test]
fn a_rank_that_never_joins_is_given_up_on() {
    on_ranks(1, |rank| {
        let error = failure(join(&CudaBackend::new(0)?, rank, 2, Duration::from_millis(50)));
        assert!(error.contains("waited 50ms for the other ranks"), "{error}");
        Ok(())
    });
}

#[test]
fn a_rank_that_falls_silent_is_given_up_on() {
    on_ranks(2, |rank| {
        let gpu = &mut CudaBackend::new(rank)?;
        // Rank 1 is ready first, so that the short deadline is not spent on its start.
        from_rank_0(1 - rank, "ready", || Ok(Vec::new()))?;
        let mut peers = join(gpu, rank, 2, Duration::from_secs(2))?;
        if rank == 0 {
            peers.start(Exchange::AllReduce(Precision::F32), &gpu.allocate(8)?)?;
            assert!(failure(peers.wait()).contains("waited 2s for the other ranks"));
            assert!(failure(peers.sum_counters(&mut [1])).contains("aborted"));
        }
        from_rank_0(rank, "given up", || Ok(Vec::new())).map(drop)
    });
}

#[test]
fn a_rank_that_aborts_fails_its_peers_wait() {
    on_ranks(2, |rank| {
        let gpu = &mut CudaBackend::new(rank)?;
        let mut peers = join(gpu, rank, 2, PATIENT)?;
        peers.start(Exchange::AllReduce(Precision::F32), &gpu.allocate(8)?)?;
        if rank == 0 {
            assert!(failure(peers.wait()).contains("remote process exited"));
        }
        Ok(())
    });
}

#[test]
fn two_ranks_cannot_share_a_gpu() {
    on_cards(&[(0, 80)], &[("NCCL_HOSTID", "one")], 2, |rank| {
        assert!(failure(join(&CudaBackend::new(0)?, rank, 2, PATIENT)).contains("Duplicate GPU"));
        Ok(())
    });
}
