use coord_compute::conformance::{Depth, check};
use coord_compute::reference::Reference;

#[test]
fn the_reference_keeps_to_its_buffers() {
    check(&mut Reference::default(), Depth::Full).unwrap();
}
