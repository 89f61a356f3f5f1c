//! Derives a stream's label and identity from one field of a message.

use super::instance::Instance;
use super::stream::{Origin, Stream};
use crate::protocol::payload::sparkplug::UNNAMED_METRIC_PREFIX;
use crate::protocol::quantity::{self, Description, Quantity, StreamName, StreamRole, Unit};
use crate::protocol::{Field, Message, Protocol, ScopeId};
use crate::types::text::sanitize_text;

const MAX_LABEL_IDENTIFIERS: usize = 4;

/// One field of a message, with the sensor that it is about.
pub(super) struct Reading<'a> {
    pub message: &'a Message<'a>,
    pub field: &'a Field,
    pub is_published: bool,
    /// The instance of the whole message, and that of the field's own map.
    pub instances: [Instance; 2],
}

impl Reading<'_> {
    pub fn get_origin(&self) -> Origin {
        match self.message.protocol {
            _ if self.is_published => Origin::Subscription,
            Protocol::Modbus | Protocol::Bacnet => Origin::Register,
            _ => Origin::Report,
        }
    }

    fn get_name(&self) -> &[u8] {
        self.message.fields.get_name(self.field)
    }

    /// Joins the parts of the label that distinguish the sensors on one channel.
    fn format_instance(&self) -> String {
        let fields = self.message.fields;
        let mut parts = vec![
            sanitize_text(self.message.client),
            sanitize_text(&fields.subject),
        ];
        for (instance, scope) in self.instances.iter().zip([ScopeId::ROOT, self.field.scope]) {
            if instance.hash != 0 {
                parts.extend(
                    fields
                        .format_identifiers(scope, instance.includes_ambiguous)
                        .take(MAX_LABEL_IDENTIFIERS),
                );
            }
        }
        join_words(parts)
    }

    /// Returns the name for operators and for the config: the channel, the instance and the field.
    pub fn format_label(&self, shows_unit: bool) -> String {
        let name = self.get_name();
        // A SenML name may repeat the resource path.
        let repeats_channel = name.starts_with(self.message.channel) && name.starts_with(b"/");
        let channel = if repeats_channel {
            &[]
        } else {
            self.message.channel
        };
        let unit = if shows_unit {
            self.message.fields.get_unit_text(self.field)
        } else {
            &[]
        };
        join_words(vec![
            sanitize_text(channel),
            self.format_instance(),
            sanitize_text(name),
            sanitize_text(unit),
        ])
    }

    pub fn identify_stream(&self, stream: &mut Stream) {
        let channel = sanitize_text(self.message.channel);
        let field = sanitize_text(self.get_name());
        let instance = self.format_instance();
        // A register number or an alias is comparable only with the same number on the same channel.
        let description =
            if stream.origin == Origin::Register || field.starts_with(UNNAMED_METRIC_PREFIX) {
                Description {
                    sensor: 0,
                    peer_name: format!("{channel} {field}"),
                    quantity: Quantity::UNKNOWN,
                    unit: Unit::UNKNOWN,
                    role: StreamRole::Unknown,
                }
            } else {
                let name = StreamName {
                    channel: &channel,
                    instance: &instance,
                    field: &field,
                };
                let own_unit = if self.field.unit.dimension_tag == 0 {
                    Unit::UNKNOWN
                } else {
                    self.field.unit.unit
                };
                quantity::describe_stream(name, own_unit)
            };
        // Identifiers in a nested map may only distinguish radio channels or gateways.
        let is_nested_only = self.instances[0].hash == 0 && self.instances[1].hash != 0;
        let is_relayed = !instance.is_empty()
            && (!is_nested_only || description.role == StreamRole::Measurement);
        stream.set_identity(&description, self.field.unit, is_relayed);
    }
}

fn join_words(mut words: Vec<String>) -> String {
    words.retain(|word| !word.is_empty());
    words.join(" ")
}
