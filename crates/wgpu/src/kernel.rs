//! A kernel's signature, and the WGSL program that is made of it.

use std::fmt::Write;

use coord_compute::ops::{Activation, Store};
use coord_compute::{Buffer, Dropout};

/// The storage buffers that every adapter lets a shader have.
pub const MOST_BUFFERS: usize = 8;
pub const MOST_WORDS: usize = 32;
/// In the place of a buffer's start, if it is not given.
pub const ABSENT: u32 = u32::MAX;

pub struct Kernel {
    pub name: &'static str,
    pub threads: usize,
    pub sources: &'static [&'static str],
    /// Names and WGSL types. `Value` is the compute type, and `Either` is that or `f32`.
    pub buffers: &'static [(&'static str, &'static str)],
    pub scalars: &'static [(&'static str, &'static str)],
}

/// All that makes one program of a kernel differ from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub has_subgroups: bool,
    pub value_is_half: bool,
    pub either_is_half: bool,
    /// Whether a thread keeps more sums, which is faster where there is enough work.
    pub is_large: bool,
}

impl Kernel {
    pub fn program(&self, variant: Variant) -> String {
        let Variant { has_subgroups, value_is_half, either_is_half, is_large } = variant;
        let mut text = String::from(if value_is_half { "enable f16;\n" } else { "" });
        let mut line = |line: std::fmt::Arguments<'_>| writeln!(text, "{line}").expect("a string");
        for (name, is_half) in [("Value", value_is_half), ("Either", either_is_half)] {
            line(format_args!("alias {name} = {};", if is_half { "f16" } else { "f32" }));
            line(format_args!("const {}_IS_HALF = {is_half};", name.to_uppercase()));
        }
        line(format_args!("const THREADS = {}u;\nconst LARGE = {is_large};", self.threads));
        line(format_args!("struct Arguments {{\n    groups: u32,\n    groups_across: u32,"));
        let starts = self.buffers.iter().map(|&(name, _)| (name, "u32"));
        for (name, kind) in starts.chain(self.scalars.iter().copied()) {
            line(format_args!("    {name}: {kind},"));
        }
        line(format_args!("}}\n@group(0) @binding({MOST_BUFFERS}) var<uniform> args: Arguments;"));
        // One allocation often holds both inputs and outputs, and wgpu lets it have only one usage.
        for (index, (name, kind)) in self.buffers.iter().enumerate() {
            line(format_args!(
                "@group(0) @binding({index}) var<storage, read_write> {name}: array<{kind}>;"
            ));
        }
        text += include_str!("shaders/common.wgsl");
        text += match has_subgroups {
            true => include_str!("shaders/main_with_subgroups.wgsl"),
            false => include_str!("shaders/main.wgsl"),
        };
        text + &self.sources.concat()
    }
}

/// A kernel with its arguments.
pub trait Call {
    const KERNEL: &'static Kernel;

    fn buffers(&self) -> impl IntoIterator<Item = Option<&Buffer>>;

    fn write_scalars(&self, words: &mut Words);
}

/// The contents of a kernel's `args`.
#[derive(Default)]
pub struct Words {
    words: [u32; MOST_WORDS],
    len: usize,
}

impl Words {
    /// A scalar or a `vec4u`, which WGSL aligns to its size.
    pub fn push<const N: usize>(&mut self, words: [u32; N]) {
        let start = self.len.next_multiple_of(N);
        self.len = start + N;
        self.words[start..self.len].copy_from_slice(&words);
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words[..self.len])
    }
}

pub trait Scalar: Copy {
    const WGSL: &'static str = "u32";

    fn write(self, words: &mut Words);
}

impl Scalar for usize {
    fn write(self, words: &mut Words) {
        words.push([u32::try_from(self).expect("a binding has fewer than 2³² elements")]);
    }
}

impl Scalar for bool {
    fn write(self, words: &mut Words) {
        words.push([self.into()]);
    }
}

impl Scalar for f32 {
    const WGSL: &'static str = "f32";

    fn write(self, words: &mut Words) {
        words.push([self.to_bits()]);
    }
}

/// Whether an output is added to.
impl Scalar for Store {
    fn write(self, words: &mut Words) {
        (self == Store::Add).write(words);
    }
}

/// As `activations.wgsl` numbers them.
impl Scalar for Option<Activation> {
    fn write(self, words: &mut Words) {
        words.push([match self {
            None => 0,
            Some(Activation::GeluErf) => 1,
            Some(Activation::GeluTanh) => 2,
            Some(Activation::Relu) => 3,
            Some(Activation::Tanh) => 4,
            Some(Activation::Silu) => 5,
        }]);
    }
}

/// An `f32` for `softfloat.wgsl`, which takes its bits.
#[derive(Clone, Copy)]
pub struct Bits(pub f32);

impl Scalar for Bits {
    fn write(self, words: &mut Words) {
        words.push([self.0.to_bits()]);
    }
}

impl Scalar for [u32; 4] {
    const WGSL: &'static str = "vec4u";

    fn write(self, words: &mut Words) {
        words.push(self);
    }
}

/// `args.masks` of `masks.wgsl`.
pub fn masks(dropout: Option<Dropout<'_>>) -> [u32; 4] {
    dropout.map_or([0; 4], |dropout| {
        let key = dropout.key;
        [key as u32, (key >> 32) as u32, dropout.threshold(), dropout.scale().to_bits()]
    })
}

/// Declares a [`Call`] for each kernel, and `ALL`. A kernel names its files in `shaders/`, its own
/// last, and then its buffers, those that may be absent, and its scalars.
macro_rules! kernels {
    ($(
        $call:ident: $threads:literal threads of $($file:literal)+ {
            $($buffer:ident: $element:ty),+;
            $($optional:ident: $optional_element:ty),*;
            $($scalar:ident: $kind:ty),*
        }
    )*) => {
        #[cfg(test)]
        pub const ALL: &[&Kernel] = &[$($call::KERNEL),*];

        $(
            pub struct $call<'a> {
                $(pub $buffer: &'a Buffer,)+
                $(pub $optional: Option<&'a Buffer>,)*
                $(pub $scalar: $kind,)*
            }

            impl Call for $call<'_> {
                const KERNEL: &'static Kernel = &Kernel {
                    name: stringify!($call),
                    threads: $threads,
                    sources: &[$(include_str!(concat!("shaders/", $file, ".wgsl"))),+],
                    buffers: &[
                        $((stringify!($buffer), stringify!($element)),)+
                        $((stringify!($optional), stringify!($optional_element)),)*
                    ],
                    scalars: &[$((stringify!($scalar), <$kind>::WGSL)),*],
                };

                fn buffers(&self) -> impl IntoIterator<Item = Option<&Buffer>> {
                    [$(Some(self.$buffer),)+ $(self.$optional),*]
                }

                fn write_scalars(&self, _words: &mut Words) {
                    $(self.$scalar.write(_words);)*
                }
            }
        )*
    };
}
pub(crate) use kernels;
