//! Holds a library's global locks while the process forks.

/// Holds locks across every later fork, so that a child never finds one locked by a thread that it
/// doesn't have.
///
/// Write `hold_across_forks!(GUARDS = EXPRESSION)`, with the guards' type and an expression that takes
/// the locks. The forking thread evaluates it before the fork, and both processes drop the guards
/// afterwards. To change the child's data first, add a function that takes the guards.
///
/// Each use of the macro takes effect once, however often it runs. Run it before the locks are first
/// taken, and never fork while holding one. Locks that were named later are taken earlier.
///
/// ```
/// use std::sync::{Mutex, MutexGuard};
///
/// static WORKERS: Mutex<usize> = Mutex::new(0);
///
/// device_backend::process::hold_across_forks!(
///     MutexGuard<'static, usize> = WORKERS.lock().unwrap(),
///     |mut workers| *workers = 0,
/// );
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __hold_across_forks {
    ($guards:ty = $take:expr $(,)?) => {
        $crate::process::hold_across_forks!($guards = $take, drop)
    };
    ($guards:ty = $take:expr, $in_child:expr $(,)?) => {{
        ::std::thread_local! {
            static HELD: ::std::cell::Cell<Option<$guards>> = const { ::std::cell::Cell::new(None) };
        }
        extern "C" fn before() {
            let _ = HELD.try_with(|held| held.set(Some($take)));
        }
        extern "C" fn parent() {
            let _ = HELD.try_with(::std::cell::Cell::take);
        }
        extern "C" fn child() {
            let in_child: fn($guards) = $in_child;
            if let Ok(Some(guards)) = HELD.try_with(::std::cell::Cell::take) {
                in_child(guards);
            }
        }
        static INSTALLED: ::std::sync::Once = ::std::sync::Once::new();
        INSTALLED.call_once(|| $crate::process::install_fork_handlers(before, parent, child));
    }};
}

/// Serves [`hold_across_forks`](super::hold_across_forks), whose users may not depend on `libc`.
#[doc(hidden)]
pub fn install_fork_handlers(
    before: extern "C" fn(),
    parent: extern "C" fn(),
    child: extern "C" fn(),
) {
    // SAFETY: the handlers are safe functions, and libc forgets them when this code is unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}
