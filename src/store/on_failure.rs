//! A connection whose request went unanswered may be half open, and must not be used again.

/// Runs its action unless it is disarmed, also when a timeout drops the future that holds it.
pub struct OnFailure<F: FnOnce()>(pub Option<F>);

impl<F: FnOnce()> OnFailure<F> {
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnFailure<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}

impl super::StoreError {
    pub(super) fn out_of_step() -> Self {
        Self::Unknown("the reply that came was not the one to this request".into())
    }
}
