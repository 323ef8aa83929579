//! Handing files to another process without copying them.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What decides, beside its owner, group and mode, who may use a file.
const ACCESS_ATTRIBUTES: [&str; 3] =
    ["system.posix_acl_access", "system.nfs4_acl", "security.selinux"];

pub fn is_own(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw()
}

/// Whether it is this user's, and no other may change it.
pub fn is_own_alone(file: &Metadata) -> bool {
    is_own(file) && file.mode() & 0o022 == 0
}

/// Puts a hard link to `file` in the place of `target`, and gives it that one's mode. It fails, and
/// `target` stays, if that would change who may use `target`.
pub fn replace_by_link(target: &Path, file: &Path) -> io::Result<()> {
    let access = |path: &Path| {
        let attributes = ACCESS_ATTRIBUTES.map(|name| {
            let mut value = vec![0; 64 << 10];
            let length = rustix::fs::getxattr(path, name, &mut value[..]).unwrap_or(0);
            value.truncate(length);
            value
        });
        path.metadata().map(|it| (it.uid(), it.gid(), it.mode(), attributes))
    };
    let link = target.with_added_extension("link");
    fs::hard_link(file, &link)?;
    let replace = || {
        fs::set_permissions(&link, target.metadata()?.permissions())?;
        if access(&link)? != access(target)? {
            return Err(io::Error::other("a link would have other permissions"));
        }
        fs::rename(&link, target)
    };
    replace().inspect_err(|_| _ = fs::remove_file(&link))
}

/// Makes `name` lead to `file`, which was opened at `path`, whatever becomes of that path. It
/// serves this user's processes, and must be removed before `file` is closed.
#[cfg(target_os = "linux")]
pub fn link_to_open(file: &File, _path: &Path, name: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    // Unlike a hard link, this crosses file systems and leaves the user's file untouched.
    let descriptors = Path::new("/proc/self/fd").canonicalize()?;
    // Those of a process with special privileges are root's.
    if !is_own(&descriptors.metadata()?) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    std::os::unix::fs::symlink(descriptors.join(file.as_raw_fd().to_string()), name)?;
    File::open(name).map(drop)
}

#[cfg(not(target_os = "linux"))]
pub fn link_to_open(_file: &File, path: &Path, name: &Path) -> io::Result<()> {
    fs::hard_link(path.canonicalize()?, name)
}
