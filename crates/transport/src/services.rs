//! Several gRPC services on one port, with the standard health and reflection services.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::{Arc, BoxFuture, Context, Poll, Service};
use tonic::server::NamedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::server::{HealthReporter, HealthService};
use tonic_reflection::server::Builder as Reflection;

const REFLECTION_NAMES: [&str; 2] =
    ["grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"];
/// Anybody may call the plain health port, so it holds little for a caller.
const MAX_HEALTH_REQUEST_BYTES: usize = 1024;
const MAX_HEALTH_CALLS: u32 = 16;
const HEALTH_PING_INTERVAL: Duration = Duration::from_secs(30);

type Answer = BoxFuture<Response<Body>, Infallible>;
type Handler = Arc<dyn Fn(Request<Body>) -> Answer + Send + Sync>;

/// Passes each call to the service that it names. tonic's own router would bring a web framework.
#[derive(Clone, Default)]
pub struct Services(BTreeMap<&'static str, Handler>);

impl Services {
    /// `service` is a generated server, which is always ready.
    #[expect(clippy::should_implement_trait, reason = "it is no sum")]
    pub fn add<S>(mut self, service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send,
    {
        self.0.insert(S::NAME, Arc::new(move |request| Box::pin(service.clone().call(request))));
        self
    }

    /// Adds health and reflection for all that were added before.
    pub async fn with_health_and_reflection(self, health: &Health) -> Result<Self> {
        for name in self.0.keys() {
            health.0.set_service_status(name, ServingStatus::Serving).await;
        }
        let services = self.add(health.server());
        let reflection = || {
            let described = Reflection::configure()
                .register_encoded_file_descriptor_set(coord_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(
                    tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
                );
            let names = services.0.keys().chain(&REFLECTION_NAMES);
            names.fold(described, |described, name| described.with_service_name(*name))
        };
        let current = reflection().build_v1()?;
        let older = reflection().build_v1alpha()?;
        Ok(services.add(current).add(older))
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.0.keys().copied().collect()
    }
}

impl Service<Request<Body>> for Services {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Answer {
        match request.uri().path().split('/').nth(1).and_then(|name| self.0.get(name)) {
            Some(handler) => handler(request),
            None => Box::pin(async {
                Ok(Status::unimplemented("this port has no such service").into_http())
            }),
        }
    }
}

/// What `grpc.health.v1.Health` answers.
#[derive(Clone, Default)]
pub struct Health(HealthReporter);

impl Health {
    fn server(&self) -> HealthServer<impl health_server::Health> {
        HealthServer::new(HealthService::from_health_reporter(self.0.clone()))
            .max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES)
    }

    /// From now on, the server as a whole and each of these services is `NOT_SERVING`.
    pub async fn note_stopping(&self, services: &[&str]) {
        for name in services.iter().chain(&[""]) {
            self.0.set_service_status(name, ServingStatus::NotServing).await;
        }
    }

    /// Serves health, and nothing else, without TLS: Kubernetes' probes have no certificate.
    pub async fn serve_plainly(self, listener: TcpListener) -> Result<()> {
        let server = Server::builder()
            .max_concurrent_streams(MAX_HEALTH_CALLS)
            .http2_keepalive_interval(Some(HEALTH_PING_INTERVAL));
        let health_alone = Services::default().add(self.server());
        Ok(server.serve_with_incoming(health_alone, TcpIncoming::from(listener)).await?)
    }
}
