//! Two pipes, because on one a read that waits would hold up every write. The child reads its
//! standard input, and writes to a handle that it inherits.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle, RawHandle};
use std::process::Stdio;
use std::sync::OnceLock;

use tokio::process::{Child, ChildStdin, Command};
use windows_sys::Win32::Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::System::Console::{STD_INPUT_HANDLE, SetStdHandle};

use super::check;
use super::files::duplicate;
use super::process::Group;

const HANDLE_VARIABLE: &str = "COORD_PARENT_HANDLE";

pub type FromChild = tokio::fs::File;
pub type ToChild = ChildStdin;
pub type FromParent = File;
pub type ToParent = File;

/// A child that another thread starts meanwhile would inherit the handle too.
pub fn spawn(mut command: Command) -> io::Result<(Child, (FromChild, ToChild))> {
    static CHILDREN: OnceLock<io::Result<Group>> = OnceLock::new();
    let children = CHILDREN.get_or_init(Group::ending_with_us).as_ref().map_err(|it| it.kind())?;
    let (ours, theirs) = io::pipe()?;
    set_inheritance(theirs.as_raw_handle(), HANDLE_FLAG_INHERIT)?;
    command.env(HANDLE_VARIABLE, (theirs.as_raw_handle() as usize).to_string());
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    children.add(&child)?;
    let to_child = child.stdin.take().expect("it is piped");
    Ok((child, (File::from(OwnedHandle::from(ours)).into(), to_child)))
}

pub fn open() -> io::Result<(FromParent, ToParent)> {
    let number = std::env::var(HANDLE_VARIABLE).ok().and_then(|text| text.parse::<usize>().ok());
    let handle = number.ok_or_else(|| io::Error::other("only a worker can start a rank"))?;
    set_inheritance(handle as RawHandle, 0)?;
    // SAFETY: the handle is open, as that call has shown, and was left to this function alone.
    let to_parent = unsafe { File::from_raw_handle(handle as RawHandle) };
    let from_parent = duplicate(io::stdin())?;
    // A DLL looks at standard input as it loads, and would wait behind a read of ours.
    // SAFETY: a process may be without standard input.
    check(unsafe { SetStdHandle(STD_INPUT_HANDLE, std::ptr::null_mut()) })?;
    Ok((from_parent, to_parent))
}

fn set_inheritance(handle: RawHandle, flag: u32) -> io::Result<()> {
    // SAFETY: the system checks the handle.
    check(unsafe { SetHandleInformation(handle, HANDLE_FLAG_INHERIT, flag) })
}
