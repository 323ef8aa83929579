//! Compiling CUDA C++ to machine code. A driver runs the machine code of any NVRTC of its major
//! version, whereas it refuses PTX from one that is newer than itself.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use cudarc::nvrtc::sys::{self, nvrtcResult};

macro_rules! nvrtc {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

fn check(call: &str, code: nvrtcResult) -> Result<()> {
    ensure!(code == nvrtcResult::NVRTC_SUCCESS, "{call} failed with error {}", code as u32);
    Ok(())
}

/// With the source, everything that decides the machine code.
#[derive(Debug)]
pub(crate) struct Compiler {
    pub(crate) version: (i32, i32),
    options: [CString; 3],
}

impl Compiler {
    pub(crate) fn for_architecture(card: i32) -> Result<Self> {
        // SAFETY: loading NVIDIA's library has no preconditions.
        let present = unsafe { sys::is_culib_present() };
        ensure!(present, "cannot load NVRTC: add the folder of libnvrtc.so to LD_LIBRARY_PATH");
        let mut version = (0, 0);
        let mut count = 0;
        // SAFETY: the pointers are valid, and `known` is as long as NVRTC said.
        let known = unsafe {
            nvrtc!(nvrtcVersion(&mut version.0, &mut version.1))?;
            ensure!(version.0 >= 12, "NVRTC {} is too old: install CUDA 12 or 13", version.0);
            nvrtc!(nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count as usize];
            nvrtc!(nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
            known
        };
        let target = target(card, &known).with_context(|| {
            let fix = if card < 75 { "those of CUDA 12" } else { "newer ones" };
            format!(
                "NVRTC {}.{} cannot compile for this GPU (sm_{card}): replace NVRTC and cuBLASLt \
                 with {fix}",
                version.0, version.1
            )
        })?;
        let architecture = CString::new(format!("--gpu-architecture=sm_{target}"))?;
        // NVRTC 12 would take a generic lambda for a host function, which it refuses.
        let on_device = c"--device-as-default-execution-space".into();
        Ok(Self { version, options: [architecture, c"--std=c++17".into(), on_device] })
    }

    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let source = CString::new(source)?;
        let name = c"kernels.cu".as_ptr();
        let options = self.options.each_ref().map(|option| option.as_ptr());
        let mut program = Program(null_mut());
        let mut size = 0;
        // SAFETY: the strings outlive the calls, and each output is as long as NVRTC said.
        unsafe {
            nvrtc!(nvrtcCreateProgram(&mut program.0, source.as_ptr(), name, 0, null(), null()))?;
            let compiled =
                nvrtc!(nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr()));
            if let Err(error) = compiled {
                nvrtc!(nvrtcGetProgramLogSize(program.0, &mut size))?;
                let mut log = vec![0_u8; size];
                nvrtc!(nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
                let log = String::from_utf8_lossy(&log);
                let (major, minor) = self.version;
                let log = log.trim_end_matches(['\0', '\n']);
                return Err(error.context(format!("NVRTC {major}.{minor} says: {log}")));
            }
            nvrtc!(nvrtcGetCUBINSize(program.0, &mut size))?;
            ensure!(size > 0, "NVRTC made no machine code");
            let mut cubin = vec![0_u8; size];
            nvrtc!(nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        }
    }
}

/// A card runs machine code of its own major version and of a minor one up to its own.
pub fn target(card: i32, known: &[i32]) -> Option<i32> {
    known.iter().copied().filter(|&known| known / 10 == card / 10 && known <= card).max()
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the program is ours.
            unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
        }
    }
}

#[test]
fn a_card_gets_the_nearest_machine_code_that_it_runs() {
    let targets = [70, 80, 89, 90, 120].map(|card| target(card, &[75, 80, 86, 90]));
    assert_eq!(targets, [None, Some(80), Some(86), Some(90), None]);
}
