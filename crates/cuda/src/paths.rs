//! The fast paths, each of which has a plain counterpart, and the variables that choose between them.

use anyhow::{Context, Result};

/// The names of the fast paths to turn off, between commas, or 1 for all.
pub const PLAIN_KERNELS_VARIABLE: &str = "COORD_PLAIN_KERNELS";
/// The names of those to turn on, on a card that does not take them unasked.
pub const TRY_KERNELS_VARIABLE: &str = "COORD_TRY_KERNELS";

/// Before it, cuBLASLt is reported to apply GELU to `bf16` in a slow pass of its own.
const HOPPER: u32 = 90;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    Packs,
    FusedNorm,
    MergedSums,
    Epilogues,
    Gelu,
    Dgelu,
    FusedAttention,
    TallWarps,
    BiasSums,
    BatchedProducts,
    Tuning,
}

impl Path {
    /// A path comes after those that it builds on.
    pub const ALL: [Self; 11] = [
        Self::Packs,
        Self::FusedNorm,
        Self::MergedSums,
        Self::Epilogues,
        Self::Gelu,
        Self::Dgelu,
        Self::FusedAttention,
        Self::TallWarps,
        Self::BiasSums,
        Self::BatchedProducts,
        Self::Tuning,
    ];

    /// In the variables, and in a sentence.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Packs => ("packs", "16-byte loads"),
            Self::FusedNorm => ("fused_norm", "fused norms"),
            Self::MergedSums => ("merged_sums", "merged sums"),
            Self::Epilogues => ("epilogues", "cuBLASLt's epilogues"),
            Self::Gelu => ("gelu", "cuBLASLt's GELU"),
            Self::Dgelu => ("dgelu", "cuBLASLt's DGELU"),
            Self::FusedAttention => ("fused_attention", "fused attention"),
            Self::TallWarps => ("tall_warps", "attention's warps of 32 rows"),
            Self::BiasSums => ("bias_sums", "fused bias sums"),
            Self::BatchedProducts => ("batched_products", "Muon's batched products"),
            Self::Tuning => ("tuning", "cuBLASLt's timed algorithms"),
        }
    }

    pub fn description(self) -> &'static str {
        self.names().1
    }
}

/// A set of fast paths. One that is in it is taken where an operation's shapes allow.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Paths(u16);

impl Paths {
    const ALL: Self = Self((1 << Path::ALL.len()) - 1);

    /// Those that a card takes if no variable is set.
    pub fn usual(architecture: u32) -> Self {
        if architecture >= HOPPER {
            Self::ALL
        } else {
            Self::ALL.without(Path::Gelu).without(Path::Dgelu)
        }
    }

    /// With the changes that the variables ask for.
    pub fn asked_for(architecture: u32) -> Result<Self> {
        let tried = Self::in_variable(TRY_KERNELS_VARIABLE)?;
        Ok(Self(Self::usual(architecture).0 | tried.0).except(Self::turned_off()?))
    }

    pub(crate) fn turned_off() -> Result<Self> {
        Self::in_variable(PLAIN_KERNELS_VARIABLE)
    }

    fn in_variable(variable: &str) -> Result<Self> {
        let value = std::env::var_os(variable).unwrap_or_default();
        Self::named(&value.to_string_lossy()).with_context(|| format!("{variable} cannot be read"))
    }

    /// As the variables name them.
    pub fn named(names: &str) -> Result<Self> {
        let mut names = names.split(',').map(str::trim);
        names.try_fold(Self::default(), |paths, name| match name {
            "" | "0" => Ok(paths),
            "1" => Ok(Self::ALL),
            _ => {
                let path = Path::ALL.into_iter().find(|path| path.names().0 == name);
                let known = Path::ALL.map(|path| path.names().0).join(", ");
                path.map(|path| paths.with(path)).with_context(|| {
                    format!("no fast path is named {name:?}. Give 1 for all, or some of: {known}")
                })
            }
        })
    }

    pub fn except(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub(crate) fn are_all(self) -> bool {
        self == Self::ALL
    }

    pub(crate) fn has(self, path: Path) -> bool {
        self.with(path) == self
    }

    pub(crate) fn with(self, path: Path) -> Self {
        Self(self.0 | 1 << path as u16)
    }

    pub(crate) fn without(self, path: Path) -> Self {
        self.except(Self::default().with(path))
    }

    pub(crate) fn iter(self) -> impl DoubleEndedIterator<Item = Path> {
        Path::ALL.into_iter().filter(move |&path| self.has(path))
    }
}
