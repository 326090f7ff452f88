//! The kernels' source, and the options with which it is compiled.

use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::compiler::Compiler;
use crate::gpu::driver::Target;
use crate::gpu::layout;
use crate::os::thread::run_parallel;
use crate::tuning::gpu::Scope;
use crate::{DataType, Result};

impl Target {
    /// The kinds of code that run on it, the best first.
    pub(super) fn codes(&self) -> Vec<Code> {
        match self {
            Self::Nvidia(arch) => {
                let cubins = (arch / 10 * 10..=*arch).rev().map(Code::Cubin);
                cubins.chain((*arch >= 90).then_some(Code::PORTABLE)).collect()
            }
            Self::Amd(arch) => vec![Code::Amd(arch.clone())],
        }
    }
}

/// What the compiler makes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Code {
    /// It runs on this architecture, and on later ones with the same major number.
    Cubin(u32),
    /// The driver compiles it, for this architecture or any later one.
    Ptx(u32),
    Amd(String),
}

impl Code {
    /// PTX for an earlier architecture would lack the wait that overlapping launches need.
    pub const PORTABLE: Self = Self::Ptx(90);
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cubin(arch) => write!(f, "sm_{arch}"),
            Self::Ptx(arch) => write!(f, "compute_{arch}"),
            Self::Amd(arch) => f.write_str(arch),
        }
    }
}

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const HEADERS: [(&str, &str); 17] = headers!(
    "platform_cuda.cuh",
    "platform_hip.cuh",
    "accessors.cuh",
    "copy.cuh",
    "reduction.cuh",
    "reduce_buffers.cuh",
    "spin.cuh",
    "protocols.cuh",
    "block_sync.cuh",
    "ll_collectives.cuh",
    "direct.cuh",
    "pipeline_rounds.cuh",
    "pipeline.cuh",
    "simple_collectives.cuh",
    "send_recv.cuh",
    "stream_waits.cuh",
    "proxy.cuh"
);

/// By [`DataType`].
const ELEMENTS: [&str; DataType::ALL.len()] = [
    "signed char",
    "u8",
    "int",
    "u32",
    "long long",
    "u64",
    "Float16",
    "float",
    "double",
    "Bfloat16",
    "Float8<3>",
    "Float8<2>",
];

pub(super) fn source() -> CString {
    let source = [("layout.cuh", layout::header().as_str())].into_iter().chain(HEADERS).fold(
        include_str!("../kernels/kernels.cu").to_owned(),
        |source, (name, text)| {
            source.replace(&format!("#include \"{name}\""), &format!("#line 1 \"{name}\"\n{text}"))
        },
    );
    CString::new(source).expect("the kernel source has no NUL")
}

/// Without a `datatype`, the options are for the kernels that only move bytes.
pub(super) fn options(code: &Code, scope: Scope, datatype: Option<DataType>) -> Vec<String> {
    // Fused multiplications would make the result depend on the protocol.
    let mut options = match code {
        Code::Cubin(_) | Code::Ptx(_) => vec![
            format!("--gpu-architecture={code}"),
            "--fmad=false".into(),
            "-default-device".into(),
        ],
        Code::Amd(arch) => {
            vec![format!("--offload-arch={arch}"), "-ffp-contract=off".into(), "-O3".into()]
        }
    };
    options.extend([
        "-std=c++17".to_owned(),
        format!("-DONE_CONTEXT={}", u8::from(scope == Scope::Gpu)),
    ]);
    options.extend(datatype.map(|datatype| format!("-DELEMENT={}", ELEMENTS[datatype as usize])));
    options
}

/// An image for each of `units`.
pub(super) fn compile(
    compiler: &Compiler,
    code: &Code,
    scope: Scope,
    units: &[Option<DataType>],
) -> Result<Vec<Vec<u8>>> {
    let (source, next) = (source(), AtomicUsize::new(0));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(units.len());
    let shares = run_parallel(&vec![(); threads], |()| {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|index| *index < units.len());
        taken
            .map(|index| {
                Ok((index, compiler.compile(&source, code, &options(code, scope, units[index]))?))
            })
            .collect::<Result<Vec<_>>>()
    })?;
    let mut images: Vec<_> = shares.into_iter().flatten().collect();
    images.sort_by_key(|(index, _)| *index);
    Ok(images.into_iter().map(|(_, image)| image).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_compiles(target: Target, scope: Scope) {
        let units = super::super::units();
        let compiler = Compiler::load(&target, u32::MAX).unwrap();
        let images = compile(&compiler, &target.codes()[0], scope, &units)
            .unwrap_or_else(|error| panic!("{error}"));
        let has_kernel =
            |image: &Vec<u8>| image.windows(17).any(|name| name == b"collective_simple");
        assert!(images.len() == units.len() && images.iter().all(has_kernel));
    }

    /// With the newest NVRTC. `ci/packaging/build` compiles every variant with an older one.
    #[test]
    #[ignore = "needs libnvrtc, but no GPU"]
    fn every_kernel_compiles_for_nvidia() {
        check_compiles(Target::Nvidia(90), Scope::System);
    }

    #[test]
    #[ignore = "needs libhiprtc, but no GPU"]
    fn every_kernel_compiles_for_amd() {
        check_compiles(Target::Amd("gfx942".into()), Scope::Gpu);
        check_compiles(Target::Amd("gfx90a".into()), Scope::System);
    }
}
