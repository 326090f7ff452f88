//! A bfloat16 matrix product by cuBLAS, on a stream of its own.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
use cudarc::cublas::{CudaBlas, result};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use crate::gpu::Gpu;

/// The number of rows and of columns in each matrix.
pub const ORDER: usize = 8192;

pub struct Matrices {
    pub stream: Arc<CudaStream>,
    blas: CudaBlas,
    /// The two factors and the product.
    memory: [CudaSlice<u8>; 3],
}

impl Matrices {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        // SAFETY: this loads libcublas, whose initialisers have no preconditions.
        ensure!(unsafe { cudarc::cublas::sys::is_culib_present() }, "libcublas was not found");
        let stream = gpu.context.new_stream()?;
        // Zeros would take less power, and so less time.
        let random = || {
            let mut matrix = stream.alloc_zeros(2 * ORDER * ORDER)?;
            gpu.randomise(&stream, &mut matrix).map(|()| matrix)
        };
        let memory = [random()?, random()?, random()?];
        let matrices = Self { blas: CudaBlas::new(stream.clone())?, stream, memory };
        // The first product allocates and loads kernels, which could wait for a spinning rank.
        matrices.multiply()?;
        matrices.stream.synchronize()?;
        Ok(matrices)
    }

    /// Queues one product. The first factor is transposed, as in PyTorch's linear layers.
    pub fn multiply(&self) -> Result<()> {
        let [a, b, c] = self.memory.each_ref().map(|matrix| matrix.device_ptr(&self.stream).0);
        let (order, datatype, one, zero) = (ORDER as i32, cudaDataType::CUDA_R_16BF, 1f32, 0f32);
        // SAFETY: each matrix has `ORDER` squared elements, and only this stream uses it.
        unsafe {
            result::gemm_ex(
                *self.blas.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                order,
                order,
                order,
                (&raw const one).cast(),
                a as _,
                datatype,
                order,
                b as _,
                datatype,
                order,
                (&raw const zero).cast(),
                c as _,
                datatype,
                order,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }?;
        Ok(())
    }
}
