use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;

/// The type of a buffer's elements. The values are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DataType {
    Int8 = 0,
    Uint8 = 1,
    Int32 = 2,
    Uint32 = 3,
    Int64 = 4,
    Uint64 = 5,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
    Float8E4M3 = 10,
    Float8E5M2 = 11,
}

impl DataType {
    /// Every type, in the order of their values.
    pub const ALL: &[Self] = &[
        Self::Int8,
        Self::Uint8,
        Self::Int32,
        Self::Uint32,
        Self::Int64,
        Self::Uint64,
        Self::Float16,
        Self::Float32,
        Self::Float64,
        Self::Bfloat16,
        Self::Float8E4M3,
        Self::Float8E5M2,
    ];

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 | Self::Float8E4M3 | Self::Float8E5M2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }

    /// The factor for each term of an average, which keeps their sum from overflowing. It is a
    /// power of two, so it loses no precision. Integers wrap, as in NCCL.
    #[inline]
    pub(crate) fn average_scale(self, ranks: usize) -> f64 {
        match self {
            Self::Bfloat16 | Self::Float32 | Self::Float64 => {
                1.0 / ranks.next_power_of_two() as f64
            }
            _ => 1.0,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        self as u8 >= Self::Float16 as u8
    }
}

impl std::fmt::Display for DataType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that has a [`DataType`]. A complex number counts as two of its parts.
pub trait Element: bytemuck::Pod + sealed::Sealed {
    /// This type's tag.
    const TYPE: DataType;
    /// The type itself, or that of a complex number's parts.
    type Real: Element;
}

/// How many values of its [`DataType`] one `T` holds.
pub(crate) const fn parts<T: Element>() -> usize {
    size_of::<T>() / T::TYPE.size()
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: DataType = DataType::$variant;
            type Real = Self;
        }
    )*};
}

elements!(i8 => Int8, u8 => Uint8, i32 => Int32, u32 => Uint32, i64 => Int64, u64 => Uint64);
elements!(f16 => Float16, bf16 => Bfloat16, f32 => Float32, f64 => Float64);
elements!(F8E4M3 => Float8E4M3, F8E5M2 => Float8E5M2);

impl<T: Element<Real = T>> sealed::Sealed for Complex<T> {}
impl<T: Element<Real = T>> Element for Complex<T> {
    const TYPE: DataType = T::TYPE;
    type Real = T;
}
