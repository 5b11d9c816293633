apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kvpools.kvpool.io
spec:
  group: kvpool.io
  scope: Namespaced
  names: {kind: KVPool, listKind: KVPoolList, plural: kvpools, singular: kvpool}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Sharing, type: string, jsonPath: '.status.conditions[?(@.type=="Sharing")].status'}
        - {name: Members, type: integer, jsonPath: .status.members}
        - {name: Hit-Rate, type: number, jsonPath: .status.hitRate}
        - {name: Redundancy, type: number, jsonPath: .status.redundancy}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Policy, type: string, priority: 1, jsonPath: .spec.reclaim.policy}
        - {name: Reason, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Sharing")].reason'}
      schema:
        openAPIV3Schema:
          description: One KV cache, shared by the pods of this namespace that have the label kvpool.io/pool=NAME.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,51}$')
              message: >-
                metadata.name also names a Service: start it with a letter, and use at most 52 lower-case letters,
                digits and hyphens
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: What the pool should be.
              type: object
              x-kubernetes-validations:
                - rule: has(self.size)
                  fieldPath: .size
                  reason: FieldValueRequired
                  message: give the memory that each pod adds to the pool, such as 64Gi
                - rule: >-
                    !has(self.size) || !has(self.hugePageSize) || !isQuantity(string(self.size))
                    || !(self.hugePageSize in ['2Mi', '1Gi'])
                    || int(quantity(string(self.size)).asApproximateFloat())
                    % quantity(self.hugePageSize).asInteger() == 0
                  fieldPath: .size
                  message: must be a whole number of hugepages; write it as a multiple of hugePageSize, such as 64Gi
                # The second half keeps a pool valid that was stored with this mistake.
                - rule: >-
                    !has(self.size) || !self.?sidecar.?resources.?limits.?memory.hasValue()
                    || !isQuantity(string(self.size)) || !isQuantity(string(self.sidecar.resources.limits['memory']))
                    || quantity(string(self.sidecar.resources.limits['memory'])).isGreaterThan(
                    quantity(has(self.hugePageSize) ? '0' : string(self.size)).add(quantity('160Mi')))
                    || (oldSelf.hasValue() && oldSelf.value().?sidecar.?resources.?limits.?memory.hasValue()
                    && self.size == oldSelf.value().size && has(self.hugePageSize) == has(oldSelf.value().hugePageSize)
                    && self.sidecar.resources.limits['memory'] == oldSelf.value().sidecar.resources.limits.memory)
                  optionalOldSelf: true
                  fieldPath: .sidecar.resources.limits
                  message: >-
                    memory must be over 160Mi, plus spec.size unless that is in hugepages; leave it out, and kvpool
                    computes it
              properties:
                size:
                  description: Required. The memory that each pod adds to the pool, whatever its number of ranks. From 16Mi to 16Ti.
                  x-kubernetes-int-or-string: true
                  maxLength: 32
                  x-kubernetes-validations:
                    - rule: >-
                        isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('16Mi'))
                        && !quantity(string(self)).isGreaterThan(quantity('16Ti'))
                      message: must be a quantity from 16Mi to 16Ti; write it like 512Mi or 64Gi, with no space and no B
                hugePageSize:
                  description: The size of the hugepages that hold the pool. Leave it out for ordinary memory.
                  type: string
                  enum: [2Mi, 1Gi]
                reclaim:
                  description: Which blocks give way when a pod's memory is full. Changes apply to running pods.
                  type: object
                  default: {}
                  properties:
                    policy:
                      description: The reclaim policy.
                      type: string
                      enum: [two-class, lru, keeper]
                      default: two-class
                    ownerThreshold:
                      description: Under two-class, a newly saved block that this many pods hold is a spare copy. From 2 to 255.
                      type: integer
                      default: 3
                      x-kubernetes-validations:
                        - rule: self >= 2 && self <= 255
                          message: must be from 2 to 255, since it counts the new copy too; leave it out for 3
                decodeCheckpoints:
                  description: For hybrid models, how many recurrent states of each answer are kept. From 0, which is off, to 64.
                  type: integer
                  default: 0
                  x-kubernetes-validations:
                    - rule: self >= 0 && self <= 64
                      message: must be from 0 to 64; write 2 for a hybrid model, or 0 to turn it off
                salt:
                  description: Pods that start under a new salt share nothing with the old ones. Text, or a whole number.
                  x-kubernetes-int-or-string: true
                  default: ""
                  maxLength: 256
                  x-kubernetes-validations:
                    - rule: 'type(self) != string || !self.matches("[[:cntrl:]]")'
                      message: must be one line of text; remove line breaks and other control characters
                handOverSeconds:
                  description: How long a leaving pod may hand its blocks over to the others. 0 is off. By default, and at most, the pod's terminationGracePeriodSeconds less 5.
                  type: integer
                  x-kubernetes-validations:
                    - rule: self >= 0
                      message: must not be negative; write 0 to turn it off, or leave it out for what the pod's grace period allows
                disk:
                  description: A disk under each pod's memory, for the blocks that memory drops. Leave it out for memory alone.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.size)
                      fieldPath: .size
                      reason: FieldValueRequired
                      message: give what each pod may use of the volume, such as 2Ti
                    - rule: has(self.volume)
                      fieldPath: .volume
                      reason: FieldValueRequired
                      message: 'give a volume source as in a pod, such as emptyDir: {}'
                    - rule: >-
                        !has(self.size) || !self.?volume.?emptyDir.?sizeLimit.hasValue()
                        || !isQuantity(string(self.size)) || !isQuantity(string(self.volume['emptyDir'].sizeLimit))
                        || !quantity(string(self.volume['emptyDir'].sizeLimit)).isLessThan(quantity(string(self.size)))
                      fieldPath: .volume
                      message: the emptyDir's sizeLimit is below spec.disk.size, so the kubelet would evict the pod; leave it out
                    - rule: >-
                        !has(self.size) || !isQuantity(string(self.size))
                        || !self.?volume.?ephemeral.?volumeClaimTemplate.?spec.?resources.?requests.?storage.hasValue()
                        || !isQuantity(string(self.volume['ephemeral'].volumeClaimTemplate.spec.resources.requests.storage))
                        || !quantity(string(self.volume['ephemeral'].volumeClaimTemplate.spec.resources.requests.storage))
                        .isLessThan(quantity(string(self.size)))
                      fieldPath: .volume
                      message: the claim asks for less storage than spec.disk.size; raise its request, or lower that size
                  properties:
                    size:
                      description: Required. What each pod may use of the volume. From 16Mi to 1Pi.
                      x-kubernetes-int-or-string: true
                      maxLength: 32
                      x-kubernetes-validations:
                        - rule: >-
                            isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('16Mi'))
                            && !quantity(string(self)).isGreaterThan(quantity('1Pi'))
                          message: must be a quantity from 16Mi to 1Pi; write it like 500Gi or 2Ti, with no space and no B
                    volume:
                      description: Required. One volume source, as in a pod and with no name. It must be writable, and not in memory.
                      # A map, so that a rule can count its sources. It has the fields that the rules read, of whichever
                      # source. The webhook has the API server check the rest, and a mistake shows as DiskNotInjected.
                      type: object
                      maxProperties: 8
                      additionalProperties:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          readOnly: {type: boolean}
                          medium: {type: string}
                          claimName: {type: string}
                          path: {type: string}
                          sizeLimit: &bytes
                            x-kubernetes-int-or-string: true
                            maxLength: 32
                            x-kubernetes-validations:
                              - rule: isQuantity(string(self))
                                message: must be a quantity; write it like 500Gi or 2Ti, with no space and no B
                          volumeClaimTemplate:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            properties:
                              spec:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                x-kubernetes-validations:
                                  - rule: self.?volumeMode.orValue('') != 'Block'
                                    message: the disk needs a file system; leave volumeMode out
                                properties:
                                  volumeMode: {type: string}
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      requests: {type: object, properties: {storage: *bytes}}
                      x-kubernetes-validations:
                        - rule: size(self) == 1
                          message: 'must have exactly one source, such as emptyDir: {} or persistentVolumeClaim: {claimName: NAME}'
                        - rule: >-
                            self.all(source, source in ['emptyDir', 'hostPath', 'persistentVolumeClaim', 'ephemeral', 'csi',
                            'nfs', 'iscsi', 'fc', 'awsElasticBlockStore', 'azureDisk', 'azureFile', 'cephfs', 'cinder',
                            'flexVolume', 'flocker', 'gcePersistentDisk', 'glusterfs', 'photonPersistentDisk',
                            'portworxVolume', 'quobyte', 'rbd', 'scaleIO', 'storageos', 'vsphereVolume'])
                          message: >-
                            is not a source that a pod can write to; use one such as emptyDir, persistentVolumeClaim,
                            ephemeral, hostPath, nfs or csi
                        - rule: self.all(source, !self[source].?readOnly.orValue(false))
                          message: the sidecar must write to it; remove readOnly
                        - rule: self.?emptyDir.?medium.orValue('') == ''
                          message: an emptyDir with a medium is memory, not a disk; remove medium, or raise spec.size instead
                        - rule: "!has(self.persistentVolumeClaim) || self.persistentVolumeClaim.?claimName.orValue('') != ''"
                          message: give the persistentVolumeClaim's claimName
                        - rule: "!has(self.hostPath) || self.hostPath.?path.orValue('').startsWith('/')"
                          message: give the hostPath's path, starting with /
                    writeRate:
                      description: The bytes a second that each pod may write, as a day's mean, so that peaks go at full speed. By default three times its size a day.
                      x-kubernetes-int-or-string: true
                      maxLength: 32
                      x-kubernetes-validations:
                        - rule: >-
                            isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('1Ki'))
                            && !quantity(string(self)).isGreaterThan(quantity('1Pi'))
                          message: must be a quantity from 1Ki to 1Pi; write it like 200Mi, with no B and no /s
                sidecar:
                  description: The container that each pod gains.
                  type: object
                  default: {}
                  properties:
                    image:
                      description: The image of the sidecar, and so of the engine's plugin. By default the operator's own.
                      type: string
                      maxLength: 512
                      x-kubernetes-validations:
                        - rule: self.matches('^[[:graph:]]+$')
                          message: must be an image name with no spaces; leave it out for the operator's own image
                    imagePullSecrets:
                      description: Secrets of this namespace, added to each pod and to the metaserver.
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string, minLength: 1}
                    resources:
                      description: Requests and limits. Each resource named here replaces the computed one.
                      type: object
                      properties: &resources
                        requests: &quantities
                          type: object
                          maxProperties: 16
                          x-kubernetes-validations:
                            - rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'] || name.contains('/'))
                              message: has an unknown resource; write cpu, memory, ephemeral-storage, or a device's DOMAIN/NAME
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            maxLength: 32
                            x-kubernetes-validations:
                              - rule: isQuantity(string(self)) && !string(self).startsWith('-')
                                message: must be a quantity; write it like 500m, 2 or 4Gi
                        limits: *quantities
                      x-kubernetes-validations: &within-limits
                        - rule: >-
                            !has(self.requests) || !has(self.limits) || ['cpu', 'memory'].all(name,
                            !(name in self.requests) || !(name in self.limits)
                            || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
                          message: a request is above its limit; lower the request or raise the limit
                    env:
                      description: More variables, as in a container. They replace kvpool's own of the same name.
                      type: array
                      maxItems: 128
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string, pattern: '^[-._a-zA-Z][-._a-zA-Z0-9]*$'}
                          value: {type: string}
                          valueFrom:
                            type: object
                            minProperties: 1
                            maxProperties: 1
                            properties:
                              configMapKeyRef: &key
                                type: object
                                required: [name, key]
                                properties: {name: {type: string}, key: {type: string}, optional: {type: boolean}}
                              secretKeyRef: *key
                              fieldRef:
                                type: object
                                required: [fieldPath]
                                properties: {apiVersion: {type: string}, fieldPath: {type: string}}
                              resourceFieldRef:
                                type: object
                                required: [resource]
                                properties:
                                  containerName: {type: string}
                                  resource: {type: string}
                                  divisor: {x-kubernetes-int-or-string: true}
                        x-kubernetes-validations:
                          - rule: '!(has(self.value) && has(self.valueFrom))'
                            message: has both value and valueFrom; remove one
                    securityContext:
                      description: A container's security context. Each field named here replaces kvpool's own.
                      type: object
                      x-kubernetes-validations:
                        - rule: >-
                            !has(self.privileged) || !self.privileged
                            || !has(self.allowPrivilegeEscalation) || self.allowPrivilegeEscalation
                          message: is privileged but forbids privilege escalation; remove one of the two
                      properties:
                        seccompProfile: &profile
                          type: object
                          required: [type]
                          properties:
                            type: {type: string, enum: [RuntimeDefault, Unconfined, Localhost]}
                            localhostProfile: {type: string}
                          x-kubernetes-validations:
                            - rule: (self.type == 'Localhost') == has(self.localhostProfile)
                              message: give localhostProfile with the type Localhost, and with no other
                        appArmorProfile: *profile
                        seLinuxOptions:
                          type: object
                          properties: {user: {type: string}, role: {type: string}, type: {type: string}, level: {type: string}}
                        runAsUser: {type: integer, minimum: 0}
                        runAsGroup: {type: integer, minimum: 0}
                        runAsNonRoot: {type: boolean}
                        privileged: {type: boolean}
                        allowPrivilegeEscalation: {type: boolean}
                        readOnlyRootFilesystem: {type: boolean}
                        capabilities:
                          type: object
                          properties:
                            add: {type: array, items: {type: string}}
                            drop: {type: array, items: {type: string}}
                    port:
                      description: The first of the sidecar's ten TCP ports.
                      type: integer
                      default: 7470
                      x-kubernetes-validations:
                        - rule: self >= 1024 && self <= 65526
                          message: must be from 1024 to 65526, since the sidecar is not root and takes ten ports; leave it out for 7470
                metaserver:
                  description: The pod that knows who holds which block. Changes apply at once.
                  type: object
                  default: {}
                  properties:
                    resources:
                      description: Requests and limits. Each resource named here replaces the default.
                      type: object
                      properties: *resources
                      x-kubernetes-validations: *within-limits
                    nodeSelector:
                      description: As in a pod.
                      type: object
                      additionalProperties: {type: string}
                    tolerations:
                      description: As in a pod.
                      type: array
                      items:
                        type: object
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [Equal, Exists]}
                          value: {type: string}
                          effect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
                          tolerationSeconds: {type: integer}
                    affinity:
                      description: As in a pod.
                      type: object
                      properties: # their insides are checked with the Deployment, and a mistake shows as ApplyFailed
                        nodeAffinity: &unchecked {type: object, x-kubernetes-preserve-unknown-fields: true}
                        podAffinity: *unchecked
                        podAntiAffinity: *unchecked
                    priorityClassName:
                      description: As in a pod.
                      type: string
                    labels:
                      description: Added to the metaserver's pod, Deployment and Service.
                      type: object
                      additionalProperties: {type: string}
                      x-kubernetes-validations:
                        - rule: "!['app.kubernetes.io/name', 'app.kubernetes.io/instance', 'kvpool.io/pool'].exists(key, key in self)"
                          message: kvpool finds its pods by app.kubernetes.io/name, app.kubernetes.io/instance and kvpool.io/pool; remove those
                    annotations:
                      description: Added to the same three.
                      type: object
                      additionalProperties: {type: string}
            status:
              description: What the operator last saw.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status is about.
                  type: integer
                members:
                  description: The sidecars that the metaserver hears from.
                  type: integer
                blocks:
                  description: The blocks that all members hold in memory, copies included.
                  type: object
                  properties:
                    retained:
                      description: Those that are evicted last.
                      type: integer
                    reclaimable:
                      description: The spare copies, which are evicted first.
                      type: integer
                disk:
                  description: The members' disks. Absent if none has one.
                  type: object
                  properties:
                    blocks:
                      description: The blocks on all of them.
                      type: integer
                    bytes:
                      description: The size of those blocks.
                      type: integer
                    capacityBlocks:
                      description: The blocks that they can hold. A pod counts once an engine has attached.
                      type: integer
                    writeRate:
                      description: The bytes a second that the busiest pod wrote in the last five minutes.
                      type: integer
                    driveWritesPerDay:
                      description: How many times a day that rate would write a pod's whole disk.
                      type: number
                hitRate:
                  description: The share of the blocks asked for in the last five minutes that were found, from 0 to 1. Absent if none were asked for.
                  type: number
                redundancy:
                  description: The mean number of copies of a block.
                  type: number
                sizing:
                  description: What more memory would buy, in one sentence. Absent while the metaserver has none.
                  type: string
                lastHandOverEvent:
                  description: The name of the latest Event about a hand-over, so that none is posted twice.
                  type: string
                conditions:
                  description: Ready and Sharing.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
