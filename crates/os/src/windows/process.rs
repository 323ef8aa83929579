//! Job objects take the place of process groups.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::path::PathBuf;
use std::ptr::null;

use tokio::process::{Child, Command};
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject, TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_NEW_PROCESS_GROUP, GetCurrentProcess, GetCurrentThreadId, GetThreadTimes, OpenThread,
    THREAD_QUERY_LIMITED_INFORMATION, TerminateProcess,
};

use super::check;

const KILLED: u32 = 1;

/// An executable that is running cannot be written over.
pub fn own_executable() -> PathBuf {
    std::env::current_exe().unwrap_or_default()
}

pub fn own_program() -> Command {
    Command::new(own_executable())
}

pub fn set_apart(command: &mut Command) -> &mut Command {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP)
}

pub struct Group(OwnedHandle);

impl Group {
    pub fn of(child: &Child) -> Option<Self> {
        Self::new().ok().filter(|group| group.add(child).is_ok())
    }

    pub fn kill(&self) {
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(self.0.as_raw_handle(), KILLED) };
    }

    fn new() -> io::Result<Self> {
        // SAFETY: both arguments may be null, and the result is a new handle or null.
        let job = unsafe { HandleOrNull::from_raw_handle(CreateJobObjectW(null(), null())) };
        job.try_into().map(Self).map_err(|_| io::Error::last_os_error())
    }

    /// Its members are killed when it is dropped, or when this process ends in any way.
    pub(super) fn ending_with_us() -> io::Result<Self> {
        let group = Self::new()?;
        let kind = JobObjectExtendedLimitInformation;
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
        let start = (&raw const limits).cast();
        let size = size_of_val(&limits) as u32;
        // SAFETY: the handle is open, and `limits` is of the type that `kind` names.
        check(unsafe { SetInformationJobObject(group.0.as_raw_handle(), kind, start, size) })?;
        Ok(group)
    }

    pub(super) fn add(&self, child: &Child) -> io::Result<()> {
        let process = child.raw_handle().ok_or(ErrorKind::NotFound)?;
        // SAFETY: both handles are open.
        check(unsafe { AssignProcessToJobObject(self.0.as_raw_handle(), process) })
    }
}

pub fn kill_self() {
    // SAFETY: neither call has preconditions.
    unsafe { TerminateProcess(GetCurrentProcess(), KILLED) };
}

pub struct MainThread(Option<OwnedHandle>);

impl MainThread {
    pub fn current() -> Self {
        // SAFETY: the result is a new handle or null.
        let thread = unsafe {
            let id = GetCurrentThreadId();
            HandleOrNull::from_raw_handle(OpenThread(THREAD_QUERY_LIMITED_INFORMATION, 0, id))
        };
        Self(thread.try_into().ok())
    }

    pub fn ticks(&self) -> Option<u64> {
        let thread = self.0.as_ref()?.as_raw_handle();
        let [began, ended, system, user] = &mut [FILETIME::default(); 4];
        // SAFETY: the handle is open, and the pointers are valid for the call.
        check(unsafe { GetThreadTimes(thread, began, ended, system, user) }).ok()?;
        let ticks =
            |it: &FILETIME| u64::from(it.dwHighDateTime) << 32 | u64::from(it.dwLowDateTime);
        Some(ticks(system) + ticks(user))
    }
}

pub fn network_stack() -> Option<String> {
    None
}
