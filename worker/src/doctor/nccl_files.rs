//! NCCL's files of settings. It takes from them only what no variable has set, so a variable of ours
//! would override the site's choice.

use std::path::PathBuf;

use coord_doctor::network::{NCCL_FILE, NCCL_INTERFACES};

/// What NCCL would find there for NCCL_SOCKET_IFNAME.
pub async fn interfaces() -> Option<String> {
    let named = std::env::var_os(NCCL_FILE).filter(|path| !path.is_empty());
    let users = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
    for file in users.into_iter().chain(["/etc/nccl.conf".into()]) {
        let bytes = tokio::fs::read(file).await.unwrap_or_default();
        if let Some(value) = setting(&String::from_utf8_lossy(&bytes)) {
            return Some(value.into());
        }
    }
    None
}

/// NCCL trims nothing, and the first line wins.
fn setting(text: &str) -> Option<&str> {
    text.split('\n').find_map(|line| line.strip_prefix(NCCL_INTERFACES)?.strip_prefix('='))
}

#[test]
fn a_file_is_read_as_nccl_reads_it() {
    let text = "#NCCL_SOCKET_IFNAME=a\nNCCL_SOCKET_IFNAME =b\nNCCL_SOCKET_IFNAME==c,d\nNCCL_SOCKET_IFNAME=e";
    assert_eq!(setting(text), Some("=c,d"));
    assert_eq!(setting("NCCL_DEBUG=INFO\n"), None);
}
