//! `owner.json` in the bucket, which stands in for the folder's lock. A launch cannot tell whether
//! an owner on another machine lives, so the newest launch wins, and the others stop.

use anyhow::{Context, Result, bail};
use coord_store::Url;
use serde::{Deserialize, Serialize};

use crate::Place;

const OWNER_FILE: &str = "owner.json";
/// Later versions may add keys, and keep these. Version 2 adds `has_ended`.
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Owner {
    format_version: u32,
    launch: String,
    pub machine: String,
    /// Set where the object may not be deleted.
    #[serde(default)]
    has_ended: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("a later launch on {machine} has taken {url} over")]
pub struct TakenOver {
    url: Url,
    machine: String,
}

impl Owner {
    pub fn new() -> Self {
        Self {
            format_version: FORMAT_VERSION,
            launch: uuid::Uuid::new_v4().to_string(),
            machine: coord_os::user::host_name(),
            has_ended: false,
        }
    }

    /// The launch that has not ended, if there is one.
    pub fn read(place: &Place) -> Result<Option<Self>> {
        Ok(Self::newest(place)?.filter(|owner| !owner.has_ended))
    }

    fn newest(place: &Place) -> Result<Option<Self>> {
        let url = url(place)?;
        let stored = place.bucket.get(&url)?.map(|json| serde_json::from_slice::<Self>(&json));
        let owner = stored.transpose().with_context(|| format!("{url} is damaged. Delete it"))?;
        Ok(owner.map(|it| Self { machine: it.machine.escape_debug().to_string(), ..it }))
    }

    pub fn is_on_this_machine(&self) -> bool {
        self.machine == coord_os::user::host_name()
    }

    pub fn claim(&self, place: &Place) -> Result<()> {
        place.bucket.put(&url(place)?, serde_json::to_vec(self)?)
    }

    pub fn check(&self, place: &Place) -> Result<()> {
        match Self::newest(place)? {
            Some(owner) if owner.launch == self.launch => Ok(()),
            Some(owner) => Err(TakenOver { url: place.url.clone(), machine: owner.machine }.into()),
            None => bail!("{} is gone, so the job may have been deleted", url(place)?),
        }
    }

    pub fn release(&self, place: &Place) -> Result<()> {
        if place.bucket.try_delete(&url(place)?)? {
            return Ok(());
        }
        Self { has_ended: true, ..self.clone() }.claim(place)
    }
}

fn url(place: &Place) -> Result<Url> {
    place.url.join(OWNER_FILE)
}
