//! The signature of every kernel. Its last file in `shaders/` says what it does.

use coord_compute::Buffer;
use coord_compute::ops::{Activation, Store};

use crate::kernel::{Bits, Call, Kernel, Scalar, Words, kernels};

kernels! {
    CopyOrRound: 256 threads of "copy" {
        input: f32, output: Either;;
        len: usize, adds: Store
    }
    HalfWord: 1 threads of "half_word" {
        word: u32;;
        shift: usize, bits: usize
    }
    Gather: 256 threads of "gather" {
        table: Value, indices: u32, output: Value;;
        len: usize, width: usize, entries: usize, first_entry: usize, window_entries: usize,
        adds: Store
    }
    LinkRows: 64 threads of "link_rows" {
        indices: u32, links: u32;;
        rows: usize
    }
    Scatter: 256 threads of "scatter" {
        input: Value, indices: u32, links: u32, table: Either;;
        len: usize, width: usize, first_entry: usize, window_entries: usize, padding: usize
    }
    Dropping: 64 threads of "masks" "row_masks" "dropout" {
        values: Value, origins: u32;;
        width: usize, masks: [u32; 4]
    }
    ColumnSums: 256 threads of "activations" "column_sums" {
        terms: Either, sums: f32;
        factors: Value;
        rows: usize, width: usize, stride: usize, rows_in_part: usize, adds: Store,
        activation: Option<Activation>
    }

    TiledProduct: 256 threads of "activations" "panels" "product" {
        left: Value, right: Value, output: Either;
        bias: Value, argument: Value;
        rows: usize, columns: usize, depth: usize, strides: [u32; 4], output_stride: usize,
        adds: Store, activation: Option<Activation>, takes_slope: bool
    }
    PortableProduct: 256 threads of "softfloat" "portable_product" {
        left: Value, right: Value, output: Value;;
        rows: usize, columns: usize, depth: usize, strides: [u32; 4], output_stride: usize,
        adds: Store
    }
    Slopes: 256 threads of "activations" "slopes" {
        argument: Value, grad: Value;;
        len: usize, activation: Option<Activation>
    }
    Gate: 256 threads of "activations" "gate" {
        argument: Value, gated: Value;;
        len: usize, width: usize, activation: Option<Activation>, is_backward: bool
    }

    Norm: 64 threads of "masks" "row_masks" "norm" {
        input: Value, gain: f32, inverse_deviation: f32, output: Value;
        origins: u32, residual: Value, sum: Value, bias: f32;
        width: usize, is_centred: bool, epsilon: f32, masks: [u32; 4]
    }
    NormBackward: 64 threads of "masks" "row_masks" "norm_backward" {
        normalised: Value, inverse_deviation: f32, gain: f32, grad: Value, input_grad: Value;
        origins: u32, sum_grad: Value;
        width: usize, is_centred: bool, masks: [u32; 4]
    }

    Rotary: 256 threads of "softfloat" "rotary" {
        frequencies: f32, positions: u32, table: f32;;
        len: usize, pairs: usize, scale: f32
    }
    Prepare: 32 threads of "prepare" {
        qkv: Value;
        gains: f32, normalised: Value, inverse_deviation: f32, rotary: f32;
        heads: usize, prepared_heads: usize, head_size: usize, qkv_width: usize, epsilon: f32,
        direction: f32
    }
    QkNormBackward: 32 threads of "qk_norm_backward" {
        grad: Value, gains: f32, normalised: Value, inverse_deviation: f32;;
        heads: usize, prepared_heads: usize, head_size: usize, qkv_width: usize
    }
    Attend: 256 threads of "masks" "row_masks" "panels" "attention_blocks" "attention" {
        qkv: Value, tiles: u32, log_sum_exp: f32, result: Value;
        origins: u32, bias_table: f32, buckets: u32;
        rows: usize, heads: usize, key_value_heads: usize, head_size: usize, behind: usize,
        ahead: usize, bias_reach: usize, scale: f32, masks: [u32; 4]
    }
    AttentionStatistics: 64 threads of "masks" "row_masks" "attention_statistics" {
        output: Value, output_grad: Value, log_sum_exp: f32, statistics: u32;
        origins: u32;
        rows: usize, heads: usize, head_size: usize, masks: [u32; 4]
    }
    QueryGrads: 256 threads of
        "masks" "panels" "attention_blocks" "attention_grads" "attention_queries" {
        qkv: Value, tiles: u32, output_grad: Value, statistics: u32, result: Value;
        bias_table: f32, buckets: u32, bias_sums: f32;
        rows: usize, heads: usize, key_value_heads: usize, head_size: usize, behind: usize,
        ahead: usize, bias_reach: usize, scale: f32, masks: [u32; 4], bucket_count: usize
    }
    KeyGrads: 256 threads of
        "masks" "panels" "attention_blocks" "attention_grads" "attention_keys" {
        qkv: Value, tiles: u32, output_grad: Value, statistics: u32, result: Value;
        bias_table: f32, buckets: u32;
        rows: usize, heads: usize, key_value_heads: usize, head_size: usize, behind: usize,
        ahead: usize, bias_reach: usize, scale: f32, masks: [u32; 4]
    }

    CrossEntropy: 256 threads of "cross_entropy" {
        logits: Value, labels: u32, row_weights: f32, terms: f32;;
        classes: usize, is_training: bool, scale: f32, z_loss: f32
    }

    Squares: 256 threads of "squares" {
        values: u32, sum: atomic<u32>;;
        len: usize
    }
    NormRatio: 1 threads of "softfloat" "norm_ratio" {
        denominator: u32, ratio: u32;
        numerator: u32;
    }
    AdamDirection: 256 threads of "softfloat" "adam" {
        parameters: u32, grads: u32, first_moment: u32, second_moment: u32;;
        len: usize, grad_scale: Bits, betas: [u32; 4], epsilon: Bits, weight_decay: Bits,
        is_corrected: bool, first_correction: Bits, second_correction: Bits
    }
    Descend: 256 threads of "softfloat" "descend" {
        parameters: u32, grads: u32;
        working: Value, trust: u32, orthogonal: Value;
        len: usize, learning_rate: Bits, step_size: Bits, weight_decay: Bits
    }
    MuonDirection: 256 threads of "softfloat" "muon_direct" {
        grads: u32, momentum: u32;;
        len: usize, grad_scale: Bits, beta: Bits, rest: Bits
    }
    MuonNormalise: 256 threads of "softfloat" "muon_normalise" {
        grads: u32, inverse_norm: u32, output: Value;;
        len: usize, largest_factor: Bits
    }
    MuonPolynomial: 256 threads of "softfloat" "muon_polynomial" {
        gram: Value, square: Value;;
        len: usize, first: usize, side: usize, a: Bits, b: Bits, c: Bits
    }
}

#[cfg(test)]
mod tests {
    use naga::back::{hlsl, msl};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::ALL;
    use crate::kernel::Variant;

    /// Between them they have every constant both ways.
    fn variants() -> [Variant; 3] {
        [[false; 4], [true; 4], [false, true, false, true]].map(
            |[has_subgroups, value_is_half, either_is_half, is_large]| Variant {
                has_subgroups,
                value_is_half,
                either_is_half,
                is_large,
            },
        )
    }

    fn translate(program: &str, variant: Variant) -> anyhow::Result<[String; 2]> {
        let module = naga::front::wgsl::parse_str(program)
            .map_err(|error| anyhow::anyhow!(error.emit_to_string(program)))?;
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::SUBGROUP, variant.has_subgroups);
        capabilities.set(Capabilities::SHADER_FLOAT16, variant.value_is_half);
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .map_err(|error| anyhow::anyhow!(error.emit_to_string(program)))?;

        let is_plain = !variant.has_subgroups && !variant.value_is_half;
        let shader_model = if is_plain { hlsl::ShaderModel::V5_1 } else { hlsl::ShaderModel::V6_2 };
        let options = hlsl::Options { shader_model, ..hlsl::Options::default() };
        let mut for_directx = String::new();
        let entry_points = hlsl::Writer::new(&mut for_directx, &options, &Default::default())
            .write(&module, &info, None)?
            .entry_point_names;
        let options = msl::Options { lang_version: (2, 4), ..msl::Options::default() };
        let (for_metal, written) =
            msl::write_string(&module, &info, &options, &Default::default())?;
        assert!(matches!((&entry_points[..], &written.entry_point_names[..]), ([Ok(_)], [Ok(_)])));
        Ok([for_directx, for_metal])
    }

    #[test]
    fn naga_translates_every_shader_to_hlsl_and_msl() {
        let mut programs =
            vec![("the tally", include_str!("shaders/tally.wgsl").into(), variants()[0])];
        for kernel in ALL {
            programs.extend(variants().map(|it| (kernel.name, kernel.program(it), it)));
        }
        for (name, program, variant) in &programs {
            let [hlsl, msl] = translate(program, *variant)
                .unwrap_or_else(|error| panic!("{name} {variant:?}: {error}"));
            assert!(hlsl.contains("[numthreads(") && msl.contains("kernel void"), "{name}");
        }
        let programs: String = programs.into_iter().map(|(_, program, _)| program).collect();
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/shaders")).unwrap()
        {
            let path = file.unwrap().path();
            assert!(programs.contains(&std::fs::read_to_string(&path).unwrap()), "{path:?}");
        }
    }
}
