//! The thread on which requests are made.

use std::sync::{LazyLock, mpsc};

use tokio::runtime::{Builder, Handle};
use tracing::subscriber::{NoSubscriber, with_default};

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime starts");
    let handle = runtime.handle().clone();
    // The libraries log servers' answers, which may quote credentials.
    let serve = move || {
        with_default(NoSubscriber::new(), || runtime.block_on(std::future::pending::<()>()))
    };
    std::thread::Builder::new().name("objects".into()).spawn(serve).expect("a thread starts");
    handle
});

/// Work that is under way.
pub struct Pending<T>(mpsc::Receiver<T>);

impl<T> Pending<T> {
    pub fn wait(self) -> T {
        self.0.recv().expect("the runtime never stops")
    }
}

pub fn start<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Pending<T> {
    let (done, result) = mpsc::channel();
    RUNTIME.spawn(async move { _ = done.send(work.await) });
    Pending(result)
}
