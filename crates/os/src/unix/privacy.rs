//! Keeping other users out. Modes are changed where that is possible: some file systems have none.

use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::Mode;
use rustix::process::{getegid, umask};

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const READ: u32 = 0o444;
const ENTER: u32 = 0o111;
const STICKY: u32 = 0o1000;
const SET_GROUP: u32 = 0o2000;

/// Makes a folder for this user alone, in one that exists. Returns false if it was there already,
/// and then leaves its mode as it is.
pub fn create_folder(path: &Path) -> io::Result<bool> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(false),
        other => other.map(|()| true),
    }
}

/// Shuts other users out of a folder, unless it is meant for all, as `/tmp` is.
pub fn close_folder(path: &Path) {
    if let Ok(mode) = path.metadata().map(|folder| folder.mode())
        && mode & (GROUP | OTHERS) != 0
        && mode & STICKY == 0
    {
        let _ = fs::set_permissions(path, Permissions::from_mode(mode & !(GROUP | OTHERS)));
    }
}

/// Narrows the umask of this process, so that what it writes in `output` can be read only by those
/// who can read all of `inputs`. A pipe or an object in S3 has no mode to follow, and so counts as
/// private. `-` is standard input.
pub fn inherit_from(inputs: &[impl AsRef<Path>], output: &Path) {
    let mask = mask_for(inputs, output);
    if mask != 0 {
        let before = umask(Mode::RWXG | Mode::RWXO);
        umask(before | Mode::from_raw_mode(mask as _));
    }
}

/// The umask of this process. Reading it changes it for an instant, so do it before other threads start.
pub fn current_mask() -> u32 {
    let mask = umask(Mode::RWXG | Mode::RWXO);
    umask(mask);
    mask.bits() as _
}

fn mask_for(inputs: &[impl AsRef<Path>], output: &Path) -> u32 {
    let output = std::path::absolute(output).unwrap_or_default();
    let place = output.ancestors().find_map(|it| it.canonicalize().ok()).unwrap_or_default();
    let given_group = place.metadata().ok().filter(|folder| folder.mode() & SET_GROUP != 0);
    let group = given_group.map_or(getegid().as_raw(), |folder| folder.gid());
    let kept_out = |entry: Metadata, right: u32| {
        let denies = |class: u32| entry.mode() & right & class == 0;
        match (denies(GROUP), denies(OTHERS)) {
            (false, false) => 0,
            (false, true) if entry.gid() == group => OTHERS,
            _ => GROUP | OTHERS,
        }
    };
    let mut mask = 0;
    for input in inputs.iter().map(AsRef::as_ref) {
        let input = if input == "-" { Path::new("/dev/stdin") } else { input };
        let found = input.canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        let Some((file, input)) = found.ok().filter(|(it, _)| it.is_file() || it.is_dir()) else {
            return GROUP | OTHERS;
        };
        mask |= kept_out(file, READ);
        // A folder that also holds the output guards both alike.
        for folder in input.ancestors().skip(1).take_while(|folder| !place.starts_with(folder)) {
            mask |= folder.metadata().map_or(0, |folder| kept_out(folder, ENTER));
        }
    }
    mask
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_closed_to_whoever_cannot_reach_its_input() {
        let root = tempfile::tempdir().unwrap();
        let (folder, file) = (root.path().join("data"), root.path().join("data/text"));
        fs::create_dir(&folder).unwrap();
        fs::write(&file, "").unwrap();
        for (folder_mode, file_mode, output, mask) in [
            (0o755, 0o644, "job", 0),
            (0o755, 0o640, "job", 0o007),
            (0o755, 0o600, "job", 0o077),
            (0o711, 0o644, "job", 0),
            (0o750, 0o644, "job", 0o007),
            (0o700, 0o644, "job", 0o077),
            (0o700, 0o644, "data/new/job", 0),
        ] {
            fs::set_permissions(&folder, Permissions::from_mode(folder_mode)).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(file_mode)).unwrap();
            let found = mask_for(&[&file], &root.path().join(output));
            assert_eq!(found, mask, "{folder_mode:o} {file_mode:o} {output}");
        }
        let (pipe, _writer) = std::io::pipe().unwrap();
        let pipe = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pipe));
        for unknown in [&pipe, "s3://bucket/text"] {
            assert_eq!(mask_for(&[unknown], root.path()), 0o077, "{unknown}");
        }
    }
}
