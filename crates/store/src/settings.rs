//! The variables and the profile in which AWS's own tools find their settings.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

/// A key that is indented below `s3 =` is named `s3.key`.
type Section = HashMap<String, String>;

/// It holds secrets, so it cannot be printed.
pub struct Settings {
    /// An empty one counts as unset.
    pub variables: BTreeMap<String, String>,
    pub profile_name: String,
    profile: Section,
    /// The `[services]` section that the profile names.
    services: Section,
}

impl Settings {
    pub fn load() -> Result<Self> {
        let files = [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
        let texts = files.map(|(named_by, usual)| {
            let named = std::env::var_os(named_by).filter(|it| !it.is_empty()).map(PathBuf::from);
            let path = named.or_else(|| Some(std::env::home_dir()?.join(".aws").join(usual)));
            let bytes = path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
            coord_os::text::decode_lossy(&bytes)
        });
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::new(variables.collect(), &texts)
    }

    /// Of the `files`, a later one overrides an earlier one.
    pub fn new(mut variables: BTreeMap<String, String>, files: &[String]) -> Result<Self> {
        variables.retain(|_, value| !value.is_empty());
        let find = |kind: &str, name: &str| {
            let found = files.iter().filter_map(|text| section(text, kind, name));
            found.reduce(|earlier, later| earlier.into_iter().chain(later).collect())
        };
        let chosen = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"];
        let chosen = chosen.into_iter().find_map(|name| variables.get_key_value(name));
        let profile_name = chosen.map_or("default", |(_, name)| name).to_owned();
        // Going on without the profile's endpoint would send the data to Amazon.
        let profile = match (find("profile", &profile_name), chosen) {
            (None, Some((variable, name))) if name != "default" => bail!(
                "{variable} names the profile {name:?}, which is in neither ~/.aws/config nor ~/.aws/credentials. Correct or unset it"
            ),
            (found, _) => found.unwrap_or_default(),
        };
        let services = profile.get("services").map(|name| {
            find("services", name).with_context(|| {
                format!("the profile {profile_name:?} names [services {name}], which is not in ~/.aws/config. Add that section")
            })
        });
        let services = services.transpose()?.unwrap_or_default();
        Ok(Self { variables, profile_name, profile, services })
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn in_profile(&self, key: &str) -> Option<&str> {
        self.profile.get(key).map(String::as_str)
    }

    /// `None` for Amazon's own.
    pub fn endpoint(&self) -> Option<&str> {
        let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
        (names.into_iter().find_map(|name| self.variable(name)))
            .or_else(|| self.services.get("s3.endpoint_url").map(String::as_str))
            .or_else(|| self.in_profile("s3.endpoint_url"))
            .or_else(|| self.in_profile("endpoint_url"))
    }
}

/// The one headed `[kind name]`. A profile may be headed `[name]`.
fn section(text: &str, kind: &str, name: &str) -> Option<Section> {
    let (mut found, mut is_inside) = (None, false);
    // A key with no value, and how far it is indented.
    let mut parent: Option<(String, usize)> = None;
    for line in text.lines() {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if let Some((heading, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let heading = heading.trim();
            let named = heading.strip_prefix(kind).filter(|rest| rest.starts_with([' ', '\t']));
            is_inside = named.is_some_and(|rest| rest.trim().trim_matches('"') == name)
                || (kind == "profile" && heading == name);
            parent = None;
            if is_inside {
                found.get_or_insert_with(Section::new);
            }
        } else if let Some((key, value)) = line.split_once(['=', ':'])
            && let Some(values) = found.as_mut().filter(|_| is_inside)
            && !line.starts_with(['#', ';'])
        {
            let (key, value) = (key.trim().to_lowercase(), value.trim().to_owned());
            parent.take_if(|(_, its_indent)| indent <= *its_indent);
            match &parent {
                None if value.is_empty() => parent = Some((key, indent)),
                _ if value.is_empty() => {}
                None => _ = values.insert(key, value),
                Some((parent, _)) => _ = values.insert(format!("{parent}.{key}"), value),
            }
        }
    }
    found
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// `variables` are words such as `NAME=value`.
    pub fn settings(variables: &str, file: &str) -> Result<Settings> {
        let pairs = variables.split_whitespace().map(|word| word.split_once('=').unwrap());
        Settings::new(pairs.map(|(name, it)| (name.into(), it.into())).collect(), &[file.into()])
    }

    #[test]
    fn a_profile_is_found_under_either_heading_and_either_variable() {
        let text = "[default]\r\nregion=a\r\n[profile lab] # ours\n#region = b\nRegion = c\n[other]\nregion=d";
        for (variables, region) in [
            ("AWS_PROFILE=", "a"),
            ("AWS_DEFAULT_PROFILE=lab", "c"),
            ("AWS_DEFAULT_PROFILE=lab AWS_PROFILE=other", "d"),
        ] {
            assert_eq!(settings(variables, text).unwrap().in_profile("region"), Some(region));
        }
        let refusal = settings("AWS_DEFAULT_PROFILE=absent", text).err().unwrap().to_string();
        assert!(refusal.starts_with("AWS_DEFAULT_PROFILE names"), "{refusal}");
    }

    #[test]
    fn the_endpoint_is_that_of_s3_and_of_no_other_service() {
        let text = "[default]\nendpoint_url = http://all\nservices = lab\n\
            [profile plain]\nsts =\n  endpoint_url = http://sts\nendpoint_url = http://plain\n\
            [profile lost]\nservices = absent\n\
            [services lab]\ns3 =\n  endpoint_url = http://s3:9000\nsts =\n  endpoint_url = http://sts\n";
        for (variables, endpoint) in [
            ("", "http://s3:9000"),
            ("AWS_PROFILE=plain", "http://plain"),
            ("AWS_ENDPOINT_URL=http://named", "http://named"),
        ] {
            assert_eq!(settings(variables, text).unwrap().endpoint(), Some(endpoint));
        }
        assert!(settings("AWS_PROFILE=lost", text).is_err());
    }
}
