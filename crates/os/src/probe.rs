//! Reads what a short-lived child process prints.

use std::io;
use std::process::Output;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Child;

const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// For what is still in the pipes when the child ends.
const DRAIN: Duration = Duration::from_millis(500);

/// It returns soon after the child has ended. A graphics driver may start a process of its own, which
/// inherits the pipes and keeps them open.
pub async fn output_of(child: &mut Child) -> io::Result<Output> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let pipes = (child.stdout.take(), child.stderr.take());
    let reading = async { tokio::join!(read(pipes.0, &mut stdout), read(pipes.1, &mut stderr)) };
    let ending = async {
        let _ = child.wait().await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        biased;
        _ = reading => {}
        () = ending => {}
    }
    Ok(Output { status: child.wait().await?, stdout, stderr })
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, bytes: &mut Vec<u8>) {
    if let Some(mut pipe) = pipe.map(|pipe| pipe.take(MAX_OUTPUT_BYTES)) {
        // Unlike `read_to_end`, this loses nothing when it is cut short.
        while pipe.read_buf(bytes).await.is_ok_and(|count| count > 0) {}
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::process::Stdio;

    #[test]
    fn a_process_that_is_left_behind_with_the_pipes_is_not_waited_for() {
        let probing = async {
            // `cat` ends only when this test drops the other end of its input.
            let mut command = tokio::process::Command::new("sh");
            command.args(["-c", "exec 3<&0; cat <&3 & echo answer; echo complaint >&2; exit 3"]);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let mut child = command.spawn()?;
            let _input = child.stdin.take();
            let output = super::output_of(&mut child).await?;
            assert_eq!((&*output.stdout, &*output.stderr), (&b"answer\n"[..], &b"complaint\n"[..]));
            assert_eq!(output.status.code(), Some(3));
            Ok(())
        };
        crate::runtime::block_on(probing).unwrap();
    }
}
