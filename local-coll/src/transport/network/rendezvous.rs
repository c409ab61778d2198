//! The store through which hosts meet.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Wake, Waker},
    thread::{self, Thread},
};

use async_trait::async_trait;

/// A key-value store that every rank of a job can reach, such as etcd, Redis or a
/// [`SharedDir`](crate::SharedDir). No tensor passes through it.
///
/// Keys have up to 64 ASCII letters, digits and hyphens, and values have up to 64 KiB. Ranks poll, so
/// eventual consistency is enough. Ranks ignore values that an earlier job left, and remove their own
/// values once those have been read.
///
/// ```
/// use std::{collections::HashMap, io, pin::Pin};
///
/// use local_coll::{Rendezvous, async_trait};
/// use tokio::{runtime::Handle, sync::Mutex};
///
/// struct Client {
///     server: Mutex<HashMap<String, Vec<u8>>>, // stands for a connection
///     runtime: Handle,
/// }
///
/// #[async_trait]
/// impl Rendezvous for Client {
///     async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
///         self.server.lock().await.insert(key.into(), value.into());
///         Ok(())
///     }
///
///     async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
///         Ok(self.server.lock().await.get(key).cloned())
///     }
///
///     async fn remove(&self, key: &str) -> io::Result<()> {
///         self.server.lock().await.remove(key);
///         Ok(())
///     }
///
///     fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
///         self.runtime.spawn(task);
///     }
/// }
/// ```
#[async_trait]
pub trait Rendezvous: Send + Sync + 'static {
    /// Sets the value of `key`. A reader must get the whole old value or the whole new one.
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Returns the current value of `key`, without waiting for one to be set.
    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Removes `key`, if it is there.
    async fn remove(&self, key: &str) -> io::Result<()>;

    /// Starts a task that calls the other methods, and returns at once. Any thread may call this.
    ///
    /// By default the task gets a thread of its own, where it may block. **A store that needs a
    /// runtime spawns the task there,** and that runtime must run for as long as the group does.
    fn spawn(&self, mut task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        // A task that is dropped shows as an error.
        let _ = thread::Builder::new().name("memlane-store".into()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            while task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                thread::park();
            }
        });
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
