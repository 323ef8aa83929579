//! When keys expire.

use anyhow::{Context, Result, ensure};
use time::{Duration, OffsetDateTime};
use yasna::tags::TAG_UTCTIME;

use crate::Keys;

const WARNING_TIME: Duration = Duration::days(30);
const FIX: &str = "Run `coord keys DIR --renew`, and give every worker the new DIR/worker, as \
                   `coord deploy` does";

impl Keys {
    /// Fails if they have expired, and warns if they soon will.
    pub fn check_expiry(&self) -> Result<()> {
        let certificate = pem::parse(&self.certificate).ok();
        let expiry = certificate.and_then(|it| not_after(it.contents()));
        let expiry = expiry.with_context(|| self.damaged())?;
        let left = expiry - OffsetDateTime::now_utc();
        let folder = self.folder.display();
        let date = expiry.date();
        ensure!(left.is_positive(), "the keys in {folder} expired on {date}. {FIX}");
        if left < WARNING_TIME {
            tracing::warn!("the keys in {folder} expire on {date}. {FIX}");
        }
        Ok(())
    }
}

/// The end of an X.509 certificate's validity (RFC 5280, section 4.1).
fn not_after(certificate: &[u8]) -> Option<OffsetDateTime> {
    let parts = |sequence: &[u8]| {
        yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|it| it.read_der())).ok()
    };
    let signed = parts(certificate)?.into_iter().next()?;
    // It follows the version, the serial number, the algorithm and the issuer.
    let validity = parts(&signed)?.into_iter().nth(4)?;
    let end = yasna::parse_der(parts(&validity)?.get(1)?, |reader| {
        Ok(match reader.lookahead_tag()? {
            TAG_UTCTIME => *reader.read_utctime()?.datetime(),
            _ => *reader.read_generalized_time()?.datetime(),
        })
    });
    end.ok()
}
