fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // Bind calls between our exported functions here: the process may load NVIDIA's NCCL too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // Never unload: our threads, and GPU graphs that call back into us, can outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
