//! One forward GEMM through the C interface, with no crates.
//! Build: rustc --edition 2021 forward.rs $(pkg-config --libs sgemm_bi)
//! Run it with a GPU's number, or with -2 for the CPU engine.
use std::ffi::CStr;
use std::os::raw::{c_char, c_void};

#[repr(C)]
struct Gemm {
    out: u64,
    a: u64,
    b: u64,
    bias: u64,
    m: i64,
    k: i64,
    n: i64,
    dtype: i32,
    reserved: i32,
}

type Engine = *mut c_void;

#[link(name = "sgemm_bi")]
extern "C" {
    fn sgb_last_error() -> *const c_char;
    fn sgb_engine_create(device: i32, out: *mut Engine) -> i32;
    fn sgb_engine_destroy(engine: Engine);
    fn sgb_alloc(engine: Engine, bytes: u64, address: *mut u64) -> i32;
    fn sgb_free(engine: Engine, address: u64) -> i32;
    fn sgb_upload(engine: Engine, to: u64, from: *const c_void, bytes: u64) -> i32;
    fn sgb_download(engine: Engine, to: *mut c_void, from: u64, bytes: u64) -> i32;
    fn sgb_forward(engine: Engine, gemm: *const Gemm) -> i32;
}

fn check(status: i32) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(sgb_last_error()) }.to_string_lossy().into_owned()),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = std::env::args().nth(1).map_or(Ok(0), |text| text.parse())?;
    let x = [1.0f32, 2.0, 3.0, 4.0];
    let mut y = [0.0f32; 4];
    let (mut engine, mut memory) = (std::ptr::null_mut(), 0);
    unsafe {
        check(sgb_engine_create(device, &mut engine))?;
        check(sgb_alloc(engine, 32, &mut memory))?;
        check(sgb_upload(engine, memory, x.as_ptr().cast(), 16))?;
        let (a, out) = (memory, memory + 16);
        let gemm = Gemm { out, a, b: a, bias: 0, m: 2, k: 2, n: 2, dtype: 0, reserved: 0 };
        check(sgb_forward(engine, &gemm))?;
        check(sgb_download(engine, y.as_mut_ptr().cast(), out, 16))?;
        check(sgb_free(engine, memory))?;
        sgb_engine_destroy(engine);
    }
    println!("{y:?}");
    Ok(())
}
