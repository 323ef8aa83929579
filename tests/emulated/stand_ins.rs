//! The stand-ins themselves: they compute what the PTX manual says, and refuse what a GPU would.

use std::ffi::CStr;

use anyhow::Result;
use coord_nvidia::{Block, Device, Memory, Module, Stream};

use crate::emulator::Fault;
use crate::ranks::{emulator, failure, on_cards, on_ranks};

const SOURCE: &str =
    concat!(include_str!("../../crates/cuda/src/kernels/ptx.cuh"), include_str!("probes.cu"));

/// What a kernel of probes.cu leaves of the numbers from 0 to 255.
fn probe(card: usize, kernel: &'static CStr, threads: usize) -> Result<Vec<f32>> {
    let device = Device::open(card)?;
    let stream = Stream::new(&device)?;
    let module = Module::compile(&device, SOURCE)?;
    let mut data: Vec<f32> = (0..256).map(|at| at as f32).collect();
    let memory = Memory::allocate(&device, data.len())?;
    stream.upload(bytemuck::cast_slice(&data), memory.span())?;
    module.launch(
        &stream,
        kernel,
        [1; 3],
        Block { threads, shared_bytes: 0 },
        &[memory.span().into()],
    )?;
    stream.download(memory.span(), bytemuck::cast_slice_mut(&mut data))?;
    Ok(data)
}

#[test]
fn tensor_cores_multiply_what_ldmatrix_loads() {
    on_ranks(1, |_| {
        let dot = |a: usize, b: usize| (0..16).map(|k| (16 * a + k) * (16 * b + k)).sum::<usize>();
        let expected: Vec<_> = (0..128).map(|at| dot(at / 8, at % 8) as f32).collect();
        assert_eq!(probe(0, c"product", 64)?[..128], expected);
        Ok(())
    });
}

#[test]
fn narrowing_rounds_to_the_nearest_and_ties_to_even() {
    on_ranks(1, |_| {
        let words: Vec<u32> = bytemuck::cast_vec(probe(0, c"narrowing", 64)?);
        let halves = [0x3c00, 0x3c02, 0x7bff, 0x7c00, 0x0000, 0x0002, 0x8400, 0x2e66];
        assert_eq!(words[..8], halves);
        assert_eq!(words[8..10], [0x3f82_3f80, 0x7f80_bdcd]);
        Ok(())
    });
}

#[test]
fn a_copy_lands_at_its_wait_and_shared_memory_starts_as_poison() {
    on_ranks(1, |_| {
        let data = probe(0, c"copy", 64)?;
        assert!(data[4].is_nan() && data[7].is_nan());
        assert_eq!(data[5..7], [5.0, 0.0]);
        Ok(())
    });
}

#[test]
fn the_order_of_threads_changes_between_launches() {
    on_ranks(1, |_| {
        let lasts = (0..12).map(|_| Ok(probe(0, c"last_writer", 64)?[0] as usize));
        let lasts = lasts.collect::<Result<Vec<_>>>()?;
        assert!(lasts.iter().any(|last| last / 32 != lasts[0] / 32), "{lasts:?}");
        assert!(lasts.iter().any(|last| last % 32 != lasts[0] % 32), "{lasts:?}");
        Ok(())
    });
}

#[test]
fn a_kernels_mistake_breaks_its_gpu() {
    let mistakes = [
        (c"misaligned", "an access is misaligned"),
        (c"reads_beyond_its_allocation", "it reached outside its memory"),
        (c"writes_before_its_allocation", "it wrote next to an allocation"),
        (c"writes_beyond_shared_memory", "it wrote beyond its shared memory"),
        (c"parts_at_a_shuffle", "a warp's lanes wait at different places"),
        (c"parts_at_a_barrier", "its threads wait at different barriers"),
    ];
    let cards: Vec<_> = (0..mistakes.len() as u8).map(|card| (card, 80)).collect();
    on_cards(&cards, &[], 1, |_| {
        for (card, (kernel, why)) in mistakes.into_iter().enumerate() {
            assert!(failure(probe(card, kernel, 64)).contains("_ADDRESS"));
            let traps = emulator().events(&format!("trap in {}: ", kernel.to_str()?));
            assert!(traps[0].starts_with(why), "{traps:?}");
            assert!(probe(card, c"product", 64).is_err());
        }
        Ok(())
    });
}

#[test]
fn limits_of_launches_and_architectures_hold() {
    on_cards(&[(0, 80), (1, 75)], &[], 1, |_| {
        assert!(failure(probe(0, c"product", 96)).contains("CUDA_ERROR_INVALID_VALUE"));
        for (instruction, complaint) in [
            (r#""cp.async.wait_all;""#, "needs sm_80"),
            (r#""cvt.f32.f16 %0, %1;" : "=f"(x) : "f"(x)"#, "is not modelled"),
        ] {
            let source = format!("__device__ void f(float x) {{ asm({instruction}); }}");
            assert!(failure(Module::compile(&Device::open(1)?, &source)).contains(complaint));
        }
        Ok(())
    });
}

#[test]
fn a_card_fails_once_or_until_it_is_repaired() {
    on_ranks(1, |_| {
        let (emulator, run) = (emulator(), |card| probe(card, c"product", 64));
        emulator.fail_once(0, Fault::Full);
        assert!(failure(run(0)).contains("CUDA_ERROR_OUT_OF_MEMORY"));
        assert!(emulator.has_struck(0, Fault::Full));
        run(0)?;
        emulator.fail(1, Fault::Lost);
        assert!(failure(run(1)).contains("cannot open"));
        emulator.repair(1, Fault::Lost);
        run(1)?;

        let device = Device::open(2)?;
        let stream = Stream::new(&device)?;
        let memory = Memory::allocate(&device, 1)?;
        stream.zero(memory.span())?;
        emulator.fail_once(2, Fault::Hung);
        assert!(!stream.is_idle()? && !stream.is_idle()?);
        emulator.fail_once(2, Fault::Lost);
        assert!(failure(stream.is_idle()).contains("CUDA_ERROR_UNKNOWN"));
        assert_eq!(emulator.host_waits(2), ["cuStreamQuery"]);
        Ok(())
    });
}
